"""Correct code. `test_typing.py` says what the comments mean."""

import asyncio
import concurrent.futures
from datetime import timedelta
from pathlib import Path
from typing import Any, cast, reveal_type

from declared import (
    Bare,
    Blocking,
    Box,
    Child,
    Eager,
    Marked,
    MarkedBlocking,
    MarkedChild,
    Plain,
    Record,
    blocking_square,
    describe,
    eager_square,
    same,
    same_later,
    square,
)

import asyncluster
from asyncluster import ActorHandle, Call, Group, Ref, sync


async def functions() -> None:
    reveal_type(square(1))  # all > Call[int]
    reveal_type(await describe(1, unit="s"))  # all > str
    reveal_type(square.ref(1))  # all > Ref[int]
    reveal_type(await square.options(n_gpu=1, python=Path("python")).ref(1))  # all > int
    reveal_type(await square.map(range(3), progress=True, timeout=1))  # all > list[int]
    reveal_type(await describe.map([1.0], "ms"))  # all > list[str]
    async for result in square.map([1], return_exceptions=True):
        reveal_type(result)  # all > int | BaseException
    asyncluster.Executor(2, n_cpu=1)


async def calls_and_refs(bare_call: Call, bare_ref: Ref, bare_group: Group, bare_handle: ActorHandle) -> None:
    await bare_handle.anything(await bare_call, await bare_ref, await bare_group.anything())
    reveal_type(asyncluster.put([1.5]).result())  # all > list[float]
    reveal_type(await asyncio.create_task(square(1)))  # all > int
    reveal_type(await asyncio.gather(square(1), describe(1)))  # all > tuple[int, str]
    async with asyncio.TaskGroup() as tasks:
        reveal_type(tasks.create_task(square(1)))  # all > Task[int]
    done, _ = await asyncluster.wait([square(1)])
    reveal_type(done[0].result())  # all > int
    square(1)


async def refs_as_arguments(number: Ref[int], text: Ref[str]) -> None:
    reveal_type(square(number))  # all > Call[int]; alone > error arg-type
    describe(square(1), text)  # alone > error arg-type
    describe.ref(1.5, text)  # alone > error arg-type
    Marked(0).add(number)  # alone > error arg-type
    Bare(number)  # alone > error arg-type
    await square.map([number])
    describe(1, unit=text)  # pyright > error reportArgumentType; alone > error arg-type
    describe(1, unit=cast(Any, text))


async def marked_class() -> None:
    actor = await Marked.options(name="a", checkpoint_every=timedelta(seconds=1))(0)
    reveal_type(actor)  # all > Marked
    reveal_type(actor.add(1))  # all > Call[int]
    reveal_type(actor.add.options(timeout=1).ref(1))  # all > Ref[int]
    reveal_type(await actor.fetch("a"))  # all > bytes
    reveal_type(actor.size.ref("a"))  # all > Ref[int]
    async for number in actor.numbers():
        reveal_type(number)  # all > int
    async with MarkedChild(0) as child:
        reveal_type(await child.add(1))  # all > int
    group = await asyncluster.gang(Marked, 2, args=(0,))
    reveal_type(group[0].add(1))  # all > Call[int]
    reveal_type(await group.add(1))  # mypy > list[int]; pyright, alone > Any
    await asyncluster.set_attr(actor, "count", 1)
    await asyncluster.stop(actor)


async def class_decorated_by_a_call() -> None:
    remote = asyncluster.remote_class(Plain, n_cpu=2)
    actor = await remote.options(name="a")(0)
    reveal_type(actor)  # all > ActorHandle[Plain]
    reveal_type(actor.add(1))  # mypy > Call[int]; pyright, alone > Any
    reveal_type(sync.wrap(actor))  # all > Plain
    reveal_type(sync.wrap(await asyncluster.get_actor("a")))  # all > Any
    reveal_type(asyncluster.original(remote)(0))  # all > Plain


def blocking() -> None:
    counter = Blocking(0)
    reveal_type(counter)  # all > Blocking
    reveal_type(counter.add(1))  # all > int
    counter.count *= 2
    sync.stop(counter)
    with MarkedBlocking.options(on=counter)(0) as marked:
        reveal_type(marked.add(1))  # all > int
        reveal_type(marked.add.ref(1))  # all > Ref[int]
        reveal_type(marked.fetch("a"))  # all > bytes
    reveal_type(sync.gang(Blocking, 2, args=(0,)).add(1))  # mypy > list[int]; pyright, alone > Any
    reveal_type(blocking_square(1))  # all > int
    reveal_type(list(blocking_square.map([1])))  # all > list[int]
    future: concurrent.futures.Future[int] = eager_square(1)
    reveal_type(eager_square(future.result()).result())  # all > int


def face_chosen_at_run_time(wait: bool) -> None:
    reveal_type(sync.remote_class(wait=wait)(Plain)(0))  # all > Any
    reveal_type(sync.remote_function(blocking, wait=wait)())  # all > Any


# From here on, mypy needs the plugin.


async def bare_class() -> None:
    actor = await Bare(0)
    reveal_type(actor)  # mypy, pyright > ActorHandle[Bare]
    reveal_type(actor.add(1))  # mypy > Call[int]; pyright > Any
    reveal_type(await actor.fetch("a"))  # mypy > bytes; pyright > Any
    reveal_type(actor.add.options(timeout=None).ref(actor.twice()))  # mypy > Ref[int]; pyright > Any
    reveal_type(await actor.count)  # mypy > int; pyright > Any
    reveal_type(await actor.half)  # mypy > float; pyright > Any
    reveal_type(await actor.version())  # mypy > str; pyright > Any
    reveal_type(await actor.plain())  # mypy > int; pyright > Any
    reveal_type(await actor.words())  # mypy > Stream[str]; pyright > Any
    async for number in actor.numbers():
        reveal_type(number)  # mypy > int; pyright > Any
    await actor.hook(await actor.same(1) + await actor.either(1))
    reveal_type(await Box(1.5).get())  # mypy > float; pyright > Any
    boxed: asyncluster.ActorHandle[Box[str]] = Box[str]("a")
    reveal_type(await boxed.get())  # mypy > str; pyright > Any
    reveal_type(Record(size=1))  # mypy, pyright > ActorHandle[Record]
    async with Child.options(max_memory="1GiB", on=actor)() as child:
        reveal_type(child)  # mypy, pyright > ActorHandle[Child]
        reveal_type(await child.add(Bare.LIMIT))  # mypy > int; pyright > Any
    reveal_type(asyncluster.original(Bare)(0).add(1))  # mypy, pyright > int
    await annotated(actor, None)
    await asyncluster.kill(actor)


async def annotated(actor: ActorHandle[Bare], plain: Bare | None) -> None:
    reveal_type(await actor.add(1))  # mypy > int; pyright > Any
    if isinstance(plain, Bare):
        plain.add(1)


def generic_functions() -> None:
    reveal_type(same(1.5))  # mypy > Call[Any]; pyright > Call[float]
    reveal_type(same_later(1.5))  # mypy > CallFuture[Any]; pyright > CallFuture[float]
    reveal_type(Marked(0).same(1.5))  # mypy > Call[Any]; pyright > Call[float]


async def local_class() -> None:
    @asyncluster.remote_class
    class Local:
        @asyncluster.method
        def name(self) -> str:
            return ""

        def greeting(self) -> str:
            return self.name() + "!"

    reveal_type(await Local.options(n_cpu=0)().name())  # mypy > str; pyright > Any


async def groups() -> None:
    async with Group(Bare(start) for start in range(2)) as group:
        reveal_type(group[:1])  # mypy, pyright > Group[ActorHandle[Bare]]
        reveal_type(group.add(1))  # mypy > Call[list[int]]; pyright > Any
        reveal_type(await group.add.each([1, 2]))  # mypy > list[int]; pyright > Any
        reveal_type(await group.fetch.map("abc"))  # mypy > list[bytes]; pyright > Any
        reveal_type(group.add.ref(1))  # mypy > list[Ref[int]]; pyright > Any
        reveal_type(await group.count)  # mypy > list[int]; pyright > Any
    reveal_type(await asyncluster.gang(Child, 2))  # mypy, pyright > Group[ActorHandle[Child]]


def blocking_without_a_base() -> None:
    reveal_type(Blocking.options(n_cpu=2)(0))  # mypy, pyright > Blocking
    with Blocking(0):  # pyright > error reportGeneralTypeIssues
        pass
    with Eager(0) as eager:
        reveal_type(eager.add(1))  # mypy > CallFuture[int]; pyright > Any
        reveal_type(eager.count)  # mypy > int; pyright > Any
        eager.count = 2
