import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually

from asyncluster.compat import parl

ACTORS = 300


@parl.remote_class
class Actor:
    def __init__(self, total):
        self.total = total

    def add_one(self):
        self.total += 1
        return self.total

    def pid(self):
        return os.getpid()


@pytest.mark.timeout(300)
def test_300_blocking_actors_are_driven_from_300_threads():
    master = parl.Master(port=0)
    thread = threading.Thread(target=master.run)
    thread.start()
    worker = parl.Worker(f"localhost:{master.port}", ACTORS)
    vacant = []
    all_alive = threading.Barrier(ACTORS, lambda: vacant.append(master.cpu_num), timeout=200)

    def drive(number):
        actor = Actor(number)
        all_alive.wait()
        assert [actor.add_one() for _ in range(100)] == list(range(number + 1, number + 101))
        assert actor.total == number + 100
        return actor.pid()

    try:
        parl.connect(f"localhost:{master.port}")
        with ThreadPoolExecutor(ACTORS) as pool:
            assert len(set(pool.map(drive, range(ACTORS)))) == ACTORS
        assert vacant == [0]
        eventually(lambda: master.cpu_num == ACTORS, seconds=60)
    finally:
        parl.disconnect()
        master.exit()
        worker.exit()
        thread.join()
