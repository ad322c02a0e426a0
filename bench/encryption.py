"""Time the call workloads over TCP with TLS and without, and print the rates as JSON.

Shared memory is off for both, as it is between machines.
"""

import json
import os
import subprocess
import sys
import tempfile

from calls import measure_methods, time_our_new_actors
from workloads import Work, await_each

import asyncluster

remote = asyncluster.remote_class(Work)


async def main(folder):
    async with asyncluster.connect(cpu_num=4, tls=folder), remote() as actor:
        return await measure_methods(actor, await_each) | {"new_actor": await time_our_new_actors(10)}


if __name__ == "__main__":
    os.environ["ASYNCLUSTER_SHARED_MEMORY"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "asyncluster", "certificates", folder], check=True)
        print(
            json.dumps({"": asyncluster.run(main(folder)), "aside: without TLS": asyncluster.run(main(None))})
        )
