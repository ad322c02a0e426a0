import pytest
from support import run_script

SCRIPT = """
    import os, threading, time
    from concurrent.futures import ThreadPoolExecutor
    from asyncluster.compat import parl

    @parl.remote_class
    class Actor:
        def __init__(self, total):
            self.total = total

        def add_one(self):
            self.total += 1
            return self.total

        def pid(self):
            return os.getpid()

    def drive(number):
        actor = Actor(number)
        all_alive.wait()
        assert [actor.add_one() for _ in range(10)] == list(range(number + 1, number + 11))
        assert actor.total == number + 10
        return actor.pid()

    master = parl.Master(port=0)
    threading.Thread(target=master.run).start()
    try:
        worker = parl.Worker(f"localhost:{master.port}", 300)
        parl.connect(f"localhost:{master.port}")
        all_alive = threading.Barrier(300, lambda: print("vacant:", master.cpu_num), timeout=200)
        with ThreadPoolExecutor(300) as pool:
            print("processes:", len(set(pool.map(drive, range(300)))))
        while master.cpu_num < 300:
            time.sleep(0.05)
        parl.disconnect()
    finally:
        master.exit()
    worker.exit()
"""


@pytest.mark.timeout(300)
def test_300_blocking_actors_are_driven_from_300_threads(tmp_path):
    assert run_script(tmp_path, SCRIPT, timeout=280) == "vacant: 0\nprocesses: 300\n"
