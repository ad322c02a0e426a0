"""Keep two simulators busy, and replace one whenever it crashes."""

import asyncio
import os

import asyncluster


@asyncluster.remote_class(n_cpu=0.5)
class Simulator:
    episodes = 0

    def episode(self, seed):
        self.episodes += 1
        if self.episodes == 8:
            print("physics engine: lost contact")
            os._exit(3)
        return seed * seed


async def drive(seeds, returns):
    simulator = Simulator()
    while seeds:
        seed = seeds.pop()
        try:
            returns.append(await simulator.episode(seed))
        except asyncluster.ActorDiedError as error:
            print(error)
            seeds.append(seed)
            simulator = Simulator()


async def main():
    async with asyncluster.connect():
        seeds, returns = list(range(20)), []
        await asyncio.gather(drive(seeds, returns), drive(seeds, returns))
        print(f"{len(returns)} episodes, total return {sum(returns)}")


asyncluster.run(main())
