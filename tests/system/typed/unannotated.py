"""Correct code without annotations, which the checkers read in their default modes."""

import asyncluster


@asyncluster.remote_class
class Actor:
    def __init__(self, start=0, *more):
        self.start = start

    def add_one(self, value):
        return value + 1


@asyncluster.remote_function(timeout=30)
def square(value):
    return value * value


@asyncluster.remote_function
async def double(value):
    return value * 2


async def main():
    async with asyncluster.connect():
        actor = await Actor()
        print(await actor.add_one(1), await actor.start, await Actor.options(name="a")(2).add_one(1))
        print(await square(double.ref(1)), await square.map(range(10)), await double(2) + 1)
