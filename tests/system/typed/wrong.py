"""Mistakes. `test_typing.py` says what the comments mean."""

from declared import (
    Bare,
    Blocking,
    Eager,
    Marked,
    MarkedBlocking,
    Plain,
    Record,
    blocking_square,
    describe,
    square,
)

import asyncluster
from asyncluster import Group, Ref, sync


@asyncluster.remote_class(num_cpus=1)  # mypy, alone > error call-overload; pyright > error reportCallIssue
class Misspelt: ...


def options() -> None:
    sync.remote_class(python=3.11)  # mypy, alone > error call-overload; pyright > error reportArgumentType
    sync.remote_function(name="a")  # mypy, alone > error call-overload; pyright > error reportCallIssue
    asyncluster.remote_function(wait=0)  # mypy, alone > error call-overload; pyright > error reportCallIssue
    square.options(packages=[1])  # mypy, alone > error list-item; pyright > error reportArgumentType
    square.options(max_restarts=1)  # mypy, alone > error call-arg; pyright > error reportCallIssue
    Marked.options(n_cpu="2")  # mypy, alone > error arg-type; pyright > error reportArgumentType
    Marked(0).add.options(n_cpu=1)  # mypy, alone > error call-arg; pyright > error reportCallIssue
    asyncluster.Executor(retry_on=[1])  # mypy, alone > error list-item; pyright > error reportArgumentType


def constructors() -> None:
    Bare("0")  # mypy, alone > error arg-type; pyright > error reportArgumentType
    Blocking()  # mypy, alone > error call-arg; pyright > error reportCallIssue
    Marked.options(n_cpu=1)("0")  # mypy, alone > error arg-type; pyright > error reportArgumentType
    asyncluster.remote_class(Plain)(0, 1)  # mypy, alone > error call-arg; pyright > error reportCallIssue


async def functions(text: Ref[str], numbers: Ref[list[int]]) -> None:
    square("1")  # mypy, alone > error arg-type; pyright > error reportArgumentType
    square(text)  # mypy, alone > error arg-type; pyright > error reportArgumentType
    square.ref(describe(1))  # mypy, alone > error arg-type; pyright > error reportArgumentType
    describe(1, units="s")  # mypy, alone > error call-arg; pyright > error reportCallIssue
    square.map(["1"])  # mypy, alone > error list-item; pyright > error reportArgumentType
    square.map([1], order=False)  # mypy, alone > error call-overload; pyright > error reportCallIssue
    square.remote(1)  # mypy, alone > error attr-defined; pyright > error reportAttributeAccessIssue
    print(square(1) + 1)  # mypy, alone > error operator; pyright > error reportOperatorIssue
    len(numbers)  # mypy, alone > error arg-type; pyright > error reportArgumentType
    await blocking_square(1)  # mypy, alone > error misc; pyright > error reportGeneralTypeIssues


async def marked_class(actor: Marked) -> None:
    await actor.addd(1)  # mypy, alone > error attr-defined; pyright > error reportAttributeAccessIssue
    await actor.add("1")  # mypy, alone > error arg-type; pyright > error reportArgumentType
    await actor.fetch(1)  # mypy, alone > error arg-type; pyright > error reportArgumentType
    len(await actor.add(1))  # mypy, alone > error arg-type; pyright > error reportArgumentType
    print(actor.add(1) + 1)  # mypy, alone > error operator; pyright > error reportOperatorIssue


async def blocking() -> None:
    Blocking(0).addd(1)  # mypy, alone > error attr-defined; pyright > error reportAttributeAccessIssue
    Blocking(0).add("1")  # mypy, alone > error arg-type; pyright > error reportArgumentType
    Blocking(0).count = "1"  # mypy, alone > error assignment; pyright > error reportAttributeAccessIssue
    await MarkedBlocking(0).add(1)  # mypy, alone > error misc; pyright > error reportGeneralTypeIssues


# From here on, mypy needs the plugin.


async def bare_class(text: Ref[str]) -> None:
    Bare.options(packages=1)  # mypy > error arg-type; pyright > error reportArgumentType
    Bare.options(n_cpu=1)("0")  # mypy > error arg-type; pyright > error reportArgumentType
    Record("1")  # mypy > error arg-type; pyright > error reportArgumentType
    actor = Bare(0)
    await actor.addd(1)  # mypy > error attr-defined
    await actor.add("1")  # mypy > error arg-type
    await actor.add(text)  # mypy > error arg-type
    actor.add.ref()  # mypy > error call-arg
    len(await actor.add(1))  # mypy > error arg-type
    print(actor.count + 1)  # mypy > error operator
    await asyncluster.remote_class(Plain)(0).addd(1)  # mypy > error attr-defined
    await Group([actor]).addd(1)  # mypy > error attr-defined
    await Group([actor]).add("1")  # mypy > error arg-type
    Eager(0).addd(1)  # mypy > error attr-defined
