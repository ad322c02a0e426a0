"""A gang's checkpoints: each member copies its state at the same point, and the leader commits them as one.

Members keep their copies by key, and tell the leader which they have. It picks the newest that all have, has
each add its part to the store, and joins the parts behind its fence. Until then nothing can be restored from
them, so whatever is killed, all members resume from the same key.
"""

import asyncio
import concurrent.futures
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

import msgpack

from asyncluster._job.checkpoints import Checkpoints, Promise, Retries, is_master_away
from asyncluster._job.circle import Circle
from asyncluster._runtime import io_thread
from asyncluster._serialization import values
from asyncluster._wire import ganging as g
from asyncluster._wire import messages as m
from asyncluster.errors import NotConnectedError, StoreError, may_pass, passing

MAX_COPIES = 3  # the oldest, which a slower member may yet reach, and the newest two
MAX_UNMATCHED = 10  # copies in a row, after which the users are told

_UNEVEN = "the gang's members had not all come to the same call, or to the same checkpoint_here"


@dataclass
class _Copy:
    state: Any  # or why there is none
    replies: bytes
    promises: list[Promise]


class GangCheckpoints(Checkpoints):
    """One member's side. Set ``key`` before each `take`."""

    def __init__(self, circle: Circle, *args: Any) -> None:
        super().__init__(*args)
        self.circle, self.key = circle, ""
        self.resumption: concurrent.futures.Future[g.Resumption] = concurrent.futures.Future()
        self._leader = None if circle.rank else _Leader(self)
        # These belong to the I/O thread.
        self._copies: dict[str, _Copy] = {}
        self._is_sealed = self._is_alone = False
        circle.listen(self._hear, g.SavePart, g.Concluded, g.Resumption, g.Copies, m.Goodbye)

    def take(
        self, instance: object, *, is_patient: bool, asker: concurrent.futures.Future[str] | None = None
    ) -> concurrent.futures.Future[str]:
        try:
            return super().take(instance, is_patient=is_patient, asker=asker)
        except Exception as error:  # the others must not wait for this one
            io_thread.call_soon(self._add, self.key, _Copy(StoreError(values.describe(error)), b"", []))
            raise

    def seal(self) -> None:
        io_thread.call_soon(self._seal)

    def leave(self) -> None:
        """The leader goes last, as torch keeps its rendezvous there."""
        if self._leader:
            self._leader.all_sealed.result()
        self.circle.leave()

    def _hand_over(self, copy: Any, note: bytes, promises: list[Promise]) -> None:
        io_thread.call_soon(self._add, self.key, _Copy(copy, note, promises))

    def _note(self) -> bytes:
        return msgpack.packb(self.replies.dump(time.monotonic()))  # type: ignore[no-any-return]

    def _add(self, key: str, copy: _Copy) -> None:
        self._copies[key] = copy
        if len(self._copies) > MAX_COPIES:
            _, second, third, *_ = self._copies
            self._copies[third].promises += self._copies.pop(second).promises
        self._tell_leader()

    def _seal(self) -> None:
        self._is_sealed = True
        self._tell_leader()

    def _tell_leader(self) -> None:
        if self._is_alone and self._copies:
            self._conclude(g.Concluded(next(reversed(self._copies)), None, _UNEVEN))
        else:
            self.circle.tell(0, g.Copies(tuple(self._copies), self._is_sealed))

    def _hear(self, rank: int, message: m.Message) -> Awaitable[m.Answer] | None:
        match message:
            case g.SavePart(key):
                return self._save_part(key)
            case g.Concluded():
                self._conclude(message)
            case g.Resumption():
                self.resumption.set_result(message)
            case g.Copies() if self._leader:
                self._leader.note(rank, message)
            case m.Goodbye() if self._leader:
                self._leader.note(rank, g.Copies((), is_sealed=True))
            case m.Goodbye():
                self._is_alone = True
                self._tell_leader()
        return None

    async def _save_part(self, key: str) -> g.Part:
        from asyncluster.store.records import Checkpoint

        if (copy := self._copies.get(key)) is None:
            return g.Part()
        ref = self.start.request.ref
        try:
            if isinstance(copy.state, StoreError):
                raise copy.state
            terms = Checkpoint(ref.checkpoint_owner, self.start.incarnation.epoch, 1, b"", 0)
            return g.Part(await self.store()._commit_part(copy.state, ref.part_name, terms), copy.replies)
        except Exception as error:
            text = f"in rank {self.circle.rank}: {error}"
            return g.Part(error=text, may_pass=may_pass(error), is_master_away=is_master_away(error))

    def _conclude(self, news: g.Concluded) -> None:
        keys = list(self._copies)
        for key in keys[: keys.index(news.key) + 1] if news.key in keys else ():
            copy = self._copies[key]
            if news.sha1:
                self._note_saved()
                for promise in copy.promises:
                    promise.future.set_result(news.sha1)
            else:
                error = StoreError(news.error)
                copy.promises = self._fail_impatient(
                    copy.promises, passing(error) if news.may_pass else error
                )
            if not news.may_pass or not copy.promises:
                del self._copies[key]
        if self._copies.keys() != set(keys):
            self.circle.tell(0, g.Copies(tuple(self._copies), self._is_sealed))


class _Leader:
    def __init__(self, own: GangCheckpoints) -> None:
        self.all_sealed: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._own, self._circle = own, own.circle
        self._copies = [g.Copies((), is_sealed=False)] * self._circle.size
        self._concluded: dict[str, None] = {}  # the latest, which members may still be listing
        self._committing: asyncio.Task[None] | None = None
        self._unmatched = [0] * self._circle.size
        self._has_warned = False

    def note(self, rank: int, copies: g.Copies) -> None:
        self._unmatched[rank] += bool(copies.keys and copies.keys[-1] not in self._copies[rank].keys)
        self._copies[rank] = copies
        if all(each.is_sealed for each in self._copies) and not self.all_sealed.done():
            self.all_sealed.set_result(None)
        if max(self._unmatched) >= MAX_UNMATCHED and not (min(self._unmatched) or self._has_warned):
            self._has_warned, missing = True, self._unmatched.index(0)
            self._own.warn(
                f"saves no checkpoints, as rank {missing} takes none; every member must call checkpoint_here"
            )
        self._committing = self._committing or self._circle.tasks.spawn(self._commit_all())

    def _newest_common(self) -> str | None:
        keys = (key for key in reversed(self._copies[0].keys) if key not in self._concluded)
        return next((key for key in keys if all(key in each.keys for each in self._copies)), None)

    async def _commit_all(self) -> None:
        retries = None
        while key := self._newest_common():
            began, outcome = time.monotonic(), await self._commit(key)
            if isinstance(outcome, str):
                retries = None
                self._conclude(g.Concluded(key, outcome))
            elif outcome is None:
                self._forget(key)
            elif is_master_away(outcome) or may_pass(outcome):
                if not is_master_away(outcome):
                    self._circle.tell_all(g.Concluded(key, None, str(outcome), may_pass=True))
                retries = retries or Retries(self._own._warn_of_retries)
                await retries.wait_after(outcome, time.monotonic() - began)
            else:
                self._conclude(g.Concluded(key, None, str(outcome)))
        self._give_up_on_unmatched()
        self._committing = None

    async def _commit(self, key: str) -> str | Exception | None:
        """None if a member no longer has that copy."""
        from asyncluster.store.records import Record

        own, circle = self._own, self._circle
        parts = [await circle.ask(0, g.SavePart(key), g.Part)]  # first, so that replicas find theirs there
        if parts[0] and parts[0].record:
            parts += await asyncio.gather(
                *(circle.ask(n, g.SavePart(key), g.Part) for n in range(1, circle.size))
            )
        if failed := next((part for part in parts if part and part.error), None):
            error = NotConnectedError(failed.error) if failed.is_master_away else StoreError(failed.error)
            return passing(error) if failed.may_pass else error
        if len(records := [Record(*part.record) for part in parts if part and part.record]) < circle.size:
            return None
        note = msgpack.packb((own.start.job_id, [part.replies for part in parts if part]))
        try:
            return await own.store()._commit_parts(
                records, own.start.request.ref.checkpoint_name, own._terms(note)
            )
        except Exception as error:
            return error

    def _give_up_on_unmatched(self) -> None:
        for key in dict.fromkeys(
            key for each in self._copies for key in each.keys if key not in self._concluded
        ):
            lacking = [each for each in self._copies if key not in each.keys]
            has_later = any(each.keys[-1] != key for each in self._copies if key in each.keys)
            if any(each.is_sealed for each in lacking) and not has_later:
                self._conclude(g.Concluded(key, None, _UNEVEN))

    def _conclude(self, news: g.Concluded) -> None:
        self._circle.tell_all(news)
        self._forget(news.key)

    def _forget(self, key: str) -> None:
        self._concluded[key] = None
        self._unmatched = [0] * self._circle.size
        if len(self._concluded) > 100 * MAX_COPIES:
            del self._concluded[next(iter(self._concluded))]
