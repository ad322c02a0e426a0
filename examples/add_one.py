"""The smallest program. It uses the cluster at $ASYNCLUSTER_ADDRESS, or else starts one here."""

import asyncluster


@asyncluster.remote_class
class Actor:
    def add_one(self, value):
        return value + 1


async def main():
    async with asyncluster.connect():
        actor = await Actor()
        print(await actor.add_one(1))


asyncluster.run(main())
