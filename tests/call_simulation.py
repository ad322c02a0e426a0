"""Callers' cores and a job's, joined by connections that deliver any number of bytes at any time.

A history is a seeded run of calls, cancellations, checkpoints, crashes, moves and lost connections. Then
the faults stop, and every call has to end.
"""

import itertools
import random
from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from asyncluster._caller.pending import Loss, PendingCalls, Phase
from asyncluster._job import call_queue
from asyncluster._job.call_queue import Action, CallQueue
from asyncluster._job.saved_replies import Replies
from asyncluster._wire import calls
from asyncluster._wire import messages as m
from asyncluster._wire.frames import Parser, encode
from asyncluster.errors import ResourceError


@dataclass(eq=False)
class Call:
    key: tuple  # its caller's number, and its place among that caller's calls
    _call_id: int = -1
    _size: int = 0
    ends: list = field(default_factory=list)


class Pipe:
    def __init__(self):
        self.data, self.parser = bytearray(), Parser()

    def read(self, count):
        frames = []
        self.parser.feed(bytes(self.data[:count]), frames)
        del self.data[:count]
        return frames


class Connection(call_queue.Caller):
    """Both ends of one."""

    def __init__(self, name):
        super().__init__(name)
        self.up, self.down = Pipe(), Pipe()
        self.side_channel = deque()  # what goes through the worker, and so may overtake or lag
        self.is_cut = False
        self.starts, self.cancellations = [], set()


class Job:
    def __init__(self, world, incarnation):
        self.world, self.incarnation = world, incarnation
        self.queue = CallQueue(world.max_concurrency, replace(incarnation, was_constructed=True))
        self.replies = Replies(world.checkpoint_calls, retry_calls=world.ref.retry_calls)
        self.state = list(world.stored_state)
        self.replies.load(world.stored_replies, 0)
        self.tasks, self.commits, self.culprit = {}, deque(), None

    def read(self, connection, count):
        if connection.name in self.queue.callers:
            frames = connection.up.read(count)
            connection.cancellations |= {fields[1] for fields, _ in frames if fields[0] == calls.CANCEL}
            self.queue.receive(connection, frames)
            self.act()
            if connection.is_cut and not connection.up.data:
                self.queue.lose(connection, ())

    def hear_from_worker(self, connection):
        if connection.side_channel and connection.name in self.queue.callers:
            call_id, buffers = connection.side_channel.popleft()
            if buffers:
                self.queue.receive_relayed(connection, call_id, buffers)
            else:
                connection.cancellations.add(call_id)
                self.queue.cancel(connection, call_id)
            self.act()

    def act(self):
        while self.queue.actions:
            action, request = self.queue.actions.popleft()
            caller = request.caller
            if action is Action.TAKE_RECEIPT:
                caller.saved = caller.saved or self.replies.open(request.name, "")
                caller.saved.acknowledge(request.call_id, request.payload)
            elif action is Action.INTERRUPT:
                self.tasks.pop((caller, request.call_id), None)
                self.queue.running = len(self.tasks)
            else:
                assert action is Action.PURGE_SOON

    def run_next(self, *, may_park):
        if (request := self.queue.take()) is None:
            return
        caller, call_id = request.caller, request.call_id
        if may_park and caller.name in self.queue.callers:
            self.queue.park(request)
        elif self.queue.start(request):
            assert call_id > max(caller.starts[-1:], default=0) and call_id not in caller.cancellations
            assert len(self.tasks) < self.world.max_concurrency
            caller.starts.append(call_id)
            if caller.saved and (frame := caller.saved.frames.get(call_id)):
                caller.down.data += frame
                return
            if caller.saved and caller.saved.has_lost(call_id):
                return
            assert [bytes(each) for each in request.buffers] == [b"buffer"] * (request.name == "large")
            self.culprit = (
                calls.caller_number(caller.saved.caller_id if caller.saved else caller.name.hex()),
                call_id,
            )
            self.world.runs.append(request.payload)
            self.state.append(request.payload)
            if request.name == "deadly":
                self.world.crash()
            elif request.name == "async":
                self.tasks[caller, call_id] = len(self.state) - 1
                self.queue.running = len(self.tasks)
            else:
                self.reply(caller, call_id, len(self.state) - 1)

    def finish_task(self, rng):
        if self.tasks:
            key = rng.choice(list(self.tasks))
            self.reply(*key, self.tasks.pop(key))
            self.queue.running = len(self.tasks)

    def reply(self, caller, call_id, position):
        frame = encode((calls.PLAIN, call_id, position, None))
        if caller.saved:
            caller.saved.frames[call_id] = frame
        if self.replies.count(calls.CALL, is_committing=bool(self.commits)):
            self.replies.held[caller][call_id] = frame
        else:
            caller.down.data += frame

    def copy_state(self):
        if self.replies.is_due:
            self.commits.append((list(self.state), self.replies.dump(0), self.replies.copied()))

    def commit(self, *, then_reply=True):
        if self.commits:
            self.world.stored_state, self.world.stored_replies, held = self.commits.popleft()
            for caller, frames in held.items() if then_reply else ():
                caller.down.data += b"".join(frames.values())


class Caller:
    def __init__(self, world, number):
        self.world, self.number = world, number
        self.pending = PendingCalls(world.ref, lambda: f"{world.rng.getrandbits(128):032x}")
        self.connection, self.news, self.calls = None, deque(), []

    def call(self, name):
        if self.pending.phase is Phase.IDLE:
            self.pending.look()
            self.news = deque([self.world.job.incarnation])
        call, connection = Call((self.number, len(self.calls))), self.connection
        buffers = [memoryview(b"buffer")] if name == "large" else []
        try:
            head = self.pending.add(call, (calls.CALL, name, call.key, buffers, None), 0)
        except ResourceError:
            assert len(self.pending.waiters) == self.world.ref.max_pending_calls
            return
        self.calls.append(call)
        assert (head is not None) == (self.pending.phase is Phase.OPEN)
        if head and buffers and self.world.rng.random() < 0.5:
            self.send(encode((calls.RELAYED, call._call_id, name, (calls.CALL, call.key), None)))
            connection.side_channel.append((call._call_id, buffers))
        elif head:
            self.send(b"".join([head, *buffers]))

    def send(self, data):
        if data and self.connection and not self.connection.is_cut:
            self.connection.up.data += data

    def cancel(self, rng):
        if self.pending.waiters:
            call = rng.choice(list(self.pending.waiters.values()))
            call.ends.append("cancelled")
            self.send(frame := self.pending.cancel(call._call_id))
            if frame and rng.random() < 0.3:
                self.connection.side_channel.append((call._call_id, None))

    def read(self, count):
        if self.connection and not self.connection.is_cut:
            for (_, call_id, position, _), _ in (replies := self.connection.down.read(count)):
                if call := self.pending.answer(call_id):
                    call.ends.append(position)
            self.send(replies and self.pending.receipt())

    def hear(self):
        match self.news.popleft() if self.news and self.pending.phase is not Phase.IDLE else None:
            case m.Incarnation() as incarnation:
                self.pending.placed(incarnation)
            case m.Moving():
                self.send(self.pending.pause())
            case m.Restarting() as news:
                self.read(1 << 30)
                self.connection = None
                for call, loss in self.pending.restart(news):
                    call.ends.append(loss)

    def dial(self):
        job = self.world.job
        is_dialling_it = self.pending.phase is Phase.DIALLING and self.pending.incarnation == job.incarnation
        if is_dialling_it and job.queue.takes_callers:
            self.connection = Connection(next(self.world.names).to_bytes(6))
            job.queue.callers[self.connection.name] = self.connection
            self.send(b"".join(self.pending.connected("", self.connection.name)))

    def leave(self):
        self.pending.cut_off()
        self.world.has_cut = True
        self.give_up()

    def cut(self):
        if self.connection:
            self.connection.is_cut = self.world.has_cut = True
        self.pending.cut_off()

    def give_up(self):
        if self.pending.phase is Phase.CUT_OFF:
            given_up, receipt = self.pending.reset(has_ended=False)
            self.send(receipt)
            if self.connection:
                self.connection.is_cut = True
            self.connection = None
            for call in given_up:
                call.ends.append("unreachable")

    def check(self):
        waiting = [call for call in self.calls if not call.ends]
        assert list(self.pending.waiters.values()) == waiting
        assert self.pending.size == sum(call._size for call in waiting)
        assert self.pending._kept.keys() <= self.pending.waiters.keys()
        assert all(len(call.ends) <= 1 for call in self.calls)


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        retry_calls, self.checkpoint_calls = rng.choice(
            [(False, None), (False, 2), (True, 3), *[(True, 1)] * 2]
        )
        self.is_exact = retry_calls and self.checkpoint_calls == 1
        self.ref = m.ActorRef("id", "A", (), "async", rng.choice([4, 100]), 1 << 30, 1, -1, retry_calls)
        self.max_concurrency = rng.choice([1, 3])
        # A checkpoint may catch an async method half way, so that it is not for calls that are sent again.
        self.methods = ["plain", "plain", "large", *(() if retry_calls else ["async"])] * 8
        self.methods += ["deadly"] * (rng.random() < 0.2)
        self.names, self.runs, self.stored_state, self.stored_replies = itertools.count(), [], [], []
        self.job = Job(self, m.Incarnation(1))
        self.callers = [Caller(self, number) for number in range(rng.randint(1, 3))]
        self.has_crashed = self.has_cut = False

    def tell(self, *news):
        for caller in self.callers:
            caller.news.extend(news)

    def replace_job(self, *, crashed):
        old = self.job.incarnation
        self.has_crashed |= crashed
        culprit = self.job.culprit if self.rng.random() < 0.5 else None
        between = m.Incarnation(old.epoch, old.restarts + 1, old.crashes + crashed)
        self.job = Job(self, m.Incarnation(old.epoch + 1, between.restarts, between.crashes))
        self.tell(m.Restarting("id", between, culprit), self.job.incarnation)

    def crash(self):
        if self.rng.random() < 0.5:
            self.job.commit(then_reply=False)  # the worst moment
        self.replace_job(crashed=True)

    def move(self):
        self.job.queue.is_moving = True
        self.tell(m.Moving("id"))

    def go_on_moving(self):
        job = self.job
        if job.queue.is_ready_to_move:
            job.queue.finish()
        if job.queue.has_finished:
            job.replies.is_due = True
            job.copy_state()
            while job.commits:
                job.commit()
            self.replace_job(crashed=False)

    def step(self, *, with_faults):
        rng, job, caller = self.rng, self.job, self.rng.choice(self.callers)
        count = rng.choice([1, 7, 30, 1000])
        events = [
            (6, lambda: caller.read(count)),
            (4, caller.hear),
            (3, caller.dial),
            (0.5, caller.give_up),
            (8, lambda: job.run_next(may_park=with_faults and rng.random() < 0.1)),
            (2, lambda: job.finish_task(rng)),
            (2, job.copy_state),
            (2, job.commit),
            (1, job.queue.open),
            (1, job.queue.purge),
            (1, self.go_on_moving),
        ]
        if job.queue.callers:
            connection = rng.choice(list(job.queue.callers.values()))
            events += [
                (8, lambda: job.read(connection, count)),
                (2, lambda: job.hear_from_worker(connection)),
                (1, lambda: job.queue.unpark(connection)),
            ]
        if with_faults:
            events += [
                (5, lambda: caller.call(rng.choice(self.methods))),
                (1, lambda: caller.cancel(rng)),
                (0.25, self.crash),
                (0.1, self.move),
                (0.1, caller.cut),
                (0.1, caller.leave),
            ]
        weights, actions = zip(*events, strict=True)
        rng.choices(actions, weights)[0]()
        caller.check()

    def settle(self):
        for _ in range(20_000):
            if not any(
                caller.pending.waiters or caller.pending.phase is Phase.CUT_OFF for caller in self.callers
            ):
                return
            # A caller that came while the actor was starting has not heard. The shell waits only 2 s for it.
            if self.job.queue.is_moving and self.rng.random() < 0.01:
                self.tell(m.Moving("id"))
            self.step(with_faults=False)
        raise AssertionError("a call hangs")

    def check_outcomes(self):
        state, made = self.job.state, [call for caller in self.callers for call in caller.calls]
        losses = {call.ends[0] for call in made} & set(Loss)
        assert all((loss is Loss.KILLS_THE_ACTOR) == self.ref.retry_calls for loss in losses)
        assert all(call.key in self.runs for call in made if call.ends[0] is Loss.WAS_RUNNING)
        assert not any(call.key in self.runs for call in made if call.ends[0] is Loss.NOT_RUN)
        assert self.has_crashed or self.has_cut or not losses, "a move loses no call"
        assert len(set(state)) == len(state), "a call has taken effect twice"
        if not self.ref.retry_calls:
            assert len(set(self.runs)) == len(self.runs), "a call was sent twice"
        answered = [call for call in made if type(call.ends[0]) is int]
        if self.is_exact or not self.has_crashed:
            assert all(state[call.ends[0] : call.ends[0] + 1] == [call.key] for call in answered)
            for earlier, later in itertools.pairwise(answered):
                assert earlier.key[0] != later.key[0] or earlier.ends[0] < later.ends[0]


def run_history(seed, steps=500):
    """Returns how its calls ended."""
    world = World(seed)
    try:
        for _ in range(steps):
            world.step(with_faults=True)
        world.settle()
        world.check_outcomes()
    except Exception as error:
        error.add_note(f"in the history with seed {seed}")
        raise
    ends = (call.ends[0] for caller in world.callers for call in caller.calls)
    return {"answered" if type(end) is int else end for end in ends}
