"""One xparl script, timed on xparl or, with other imports, on asyncluster. It must run on Python 3.8."""

import importlib.util
import json
import os
import threading
import time

began = time.perf_counter()

from workloads import blocking_rate, blocking_steps, make_array  # noqa: E402

if importlib.util.find_spec("parl"):
    import parl
    from parl.remote.client import disconnect
    from parl.remote.master import Master
    from parl.remote.worker import Worker
else:
    from asyncluster.compat import parl
    from asyncluster.compat.parl import Master, Worker, disconnect

ADDRESS, PORT = "localhost:8010", 8010  # free, since the network namespace is our own


@parl.remote_class
class Blocking:
    def add_one(self, value):
        return value + 1

    def read(self, array):
        return float(array.max())


@parl.remote_class(wait=False)
class Deferred:
    def add_one(self, value):
        return value + 1


def main():
    master = Master(port=PORT)
    threading.Thread(target=master.run, daemon=True).start()
    worker = Worker(ADDRESS, 2)
    try:
        parl.connect(ADDRESS)
        blocking = Blocking()
        assert blocking.add_one(1) == 2
        results = {"startup": time.perf_counter() - began}
        deferred, array = Deferred(), make_array()
        results["blocking"] = blocking_rate(lambda value: blocking.add_one(value))
        results["deferred"] = blocking_rate(lambda value: deferred.add_one(value).get())

        largest = array.max()

        def send_array():
            assert blocking.read(array) == largest

        results.update(blocking_steps({"array": send_array}))
        os.write(1, f"\n{json.dumps(results)}\n".encode())
    finally:
        disconnect()
        worker.exit()
        master.exit()


if __name__ == "__main__":
    main()
