"""What the right and the wrong uses are uses of. Nothing in this folder is run."""

from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar, overload

import asyncluster
from asyncluster import sync

T = TypeVar("T")


@asyncluster.remote_class
class Bare:
    """It says nothing to the checkers."""

    LIMIT = 10

    def __init__(self, start: int, label: str = "") -> None:
        self.count = start
        self.hook: Callable[[int], int] = abs

    def add(self, amount: int) -> int:
        return self.count + amount

    def twice(self) -> int:
        return self.add(1) + self.add(1)

    async def fetch(self, key: str) -> bytes:
        return key.encode()

    def numbers(self) -> Iterator[int]:
        yield 1

    async def words(self) -> AsyncIterator[str]:
        yield ""

    def same(self, value: T) -> T:
        return value

    @overload
    def either(self, value: int) -> int: ...
    @overload
    def either(self, value: str) -> str: ...
    def either(self, value: int | str) -> int | str:
        return value

    @property
    def half(self) -> float:
        return self.count / 2

    @staticmethod
    def version() -> str:
        return ""

    @classmethod
    def plain(cls) -> int:
        return cls(0).add(1)


@asyncluster.remote_class(n_cpu=0.5, python="/usr/bin/python3", packages=["numpy"])
class Child(Bare):
    def __init__(self) -> None:
        super().__init__(0)

    def more(self) -> int:
        return super().add(1) + self.count


@asyncluster.remote_class
class Box(Generic[T]):
    def __init__(self, value: T) -> None:
        self.value = value

    def get(self) -> T:
        return self.value


@asyncluster.remote_class
@dataclass
class Record:
    size: int


@asyncluster.remote_class(max_restarts=1)
class Marked(asyncluster.Actor):
    def __init__(self, start: int) -> None:
        self.count = start

    @asyncluster.method
    def add(self, amount: int) -> int:
        return self.count + amount

    @asyncluster.method
    def twice(self) -> int:
        return Marked.add(self, 1) * 2

    async def fetch(self, key: str) -> bytes:
        return key.encode()

    @asyncluster.method
    async def size(self, key: str) -> int:
        return len(await self.fetch(key))

    @asyncluster.method
    def same(self, value: T) -> T:
        return value

    @asyncluster.method
    def numbers(self) -> Iterator[int]:
        yield 1


@asyncluster.remote_class
class MarkedChild(Marked):
    @asyncluster.method
    def add(self, amount: int) -> int:
        return Marked.add(self, amount) + 1


@sync.remote_class
class Blocking:
    def __init__(self, start: int) -> None:
        self.count = start

    def add(self, amount: int) -> int:
        return self.count + amount


@sync.remote_class(name="marked")
class MarkedBlocking(sync.Actor):
    def __init__(self, start: int) -> None:
        self.count = start

    @sync.method
    def add(self, amount: int) -> int:
        return self.count + amount

    def twice(self) -> int:
        return self.add(1) * 2

    @sync.method
    async def fetch(self, key: str) -> bytes:
        return key.encode()


@sync.remote_class(wait=False)
class Eager:
    def __init__(self, start: int) -> None:
        self.count = start

    def add(self, amount: int) -> int:
        return self.count + amount


class Plain:
    def __init__(self, start: int) -> None:
        self.count = start

    def add(self, amount: int) -> int:
        return self.count + amount


@asyncluster.remote_function
def square(value: int) -> int:
    return value * value


@asyncluster.remote_function(timeout=30, retries=2, retry_on=(OSError, KeyError), packages="requirements.txt")
async def describe(value: float, unit: str = "m") -> str:
    return f"{value} {unit}"


@asyncluster.remote_function
def same(value: T) -> T:
    return value


@sync.remote_function(wait=False)
def same_later(value: T) -> T:
    return value


@sync.remote_function
def blocking_square(value: int) -> int:
    return value * value


@sync.remote_function(wait=False)
async def eager_square(value: int) -> int:
    return value * value
