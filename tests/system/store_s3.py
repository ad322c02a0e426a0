"""Scenarios for test_store_s3.py: `python store_s3.py NAME`, in an empty folder."""

import contextlib
import http.client
import http.server
import itertools
import os
import shutil
import sys
import threading
from pathlib import Path

sys.path.extend([str(Path(__file__).parent.parent), str(Path(__file__).parent.parent / "store")])

import pytest
from obstore.store import S3Store
from stores import assert_same, nudged, weights
from support import ASYNCLUSTER, eventually, master_process, run, started

from asyncluster import StoreError, sync


def listed(prefix):
    bucket = S3Store("runs", client_options={"allow_http": True})
    return [each["path"] for each in bucket.list(prefix).collect()]


def wait_for_server():
    def answers():
        with contextlib.suppress(StoreError):
            return sync.SHA1Store("probe").push("s3://runs/probe") == 0

    eventually(answers, seconds=80)
    # For its first 15 s, SeaweedFS may keep a write waiting while it makes volumes.
    sync.SHA1Store("probe").add(weights(0, 3_000_000))
    assert sync.SHA1Store("probe").push("s3://runs/probe") == 1


@contextlib.contextmanager
def proxy(should_refuse):
    """Stands before the server, and answers "slow down" where ``should_refuse(method, path)``."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, content = 503, [], b"<Error><Code>SlowDown</Code></Error>"
            if not should_refuse(self.command, self.path):
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", 8333)) as server:
                    server.request(self.command, self.path, body, dict(self.headers))
                    reply = server.getresponse()
                    status, headers, content = reply.status, reply.getheaders(), reply.read()
            with contextlib.suppress(OSError):
                self.send_response_only(status)
                for name, value in [each for each in headers if each[0] in ("ETag", "Etag", "Last-Modified")]:
                    self.send_header(name, value)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_PUT = do_POST = do_DELETE = forward

    http.server.ThreadingHTTPServer.request_queue_size = 100
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}
        server.shutdown()


def store_command(folder, *arguments):
    return [*ASYNCLUSTER, "store", "--store", folder, *arguments]


def wiped_master():
    @sync.remote_class(name="learner", restore=True)
    class Learner:
        def __init__(self):
            self.weights, self.steps = weights(0, 3_000_000), 0

        def step(self):
            self.steps += 1
            self.weights = nudged(self.weights, self.steps)
            return self.weights

    def cluster():
        return master_process("--store", "disk", "--replica", "s3://runs/replica", "--cpu-num", 1)

    with cluster() as master, sync.connect(master.address):
        learner = Learner()
        for _ in range(5):
            last, sha1 = learner.step(), sync.checkpoint(learner)
            eventually(lambda sha1=sha1: any(sha1 in each for each in listed("replica/versions")), seconds=60)
        eventually(lambda: len(listed("replica/versions")) == 2 and not listed("replica/leases"))
        master.kill()
    shutil.rmtree("disk")
    with cluster() as master, sync.connect(master.address):
        assert_same(Learner().step(), nudged(last, 6))


def long_listings_throttling_and_two_pushers():
    values = {
        name: [weights(n, 1200) for n in range(start, start + 900)] for name, start in [("a", 0), ("b", 400)]
    }
    for name, value in values.items():
        sync.SHA1Store(name).add(value, name=name)
    requests = itertools.count()
    with proxy(lambda *_: next(requests) % 9 == 0) as throttled:
        with (
            started(store_command("a", "push", "s3://runs/shared"), env=throttled) as first,
            started(store_command("b", "push", "s3://runs/shared"), env=throttled) as second,
        ):
            assert first.stdout.read() == second.stdout.read() == "Versions copied: 1\n"
        run(store_command("both", "pull", "s3://runs/shared"), env=throttled, timeout=100)
    assert len(listed("shared/blocks")) > 1300
    assert_same({name: sync.SHA1Store("both").get(name) for name in values}, values)


def killed_copies():
    """Each attempt is killed at its sixth block."""
    store, states = sync.SHA1Store("own"), [nudged(weights(0, 4_000_000), step) for step in range(4)]
    for state in states:
        store.add(state, name="run")
    for folder, command in ("own", "push"), ("new", "pull"):
        for attempt in itertools.count(1):
            assert attempt < 9
            moved = []

            def kill_in_time(method, path, moved=moved):
                moved += [path] * ("/blocks/" in path)
                if len(moved) >= 6:
                    victim.kill()
                return len(moved) >= 6

            with (
                proxy(kill_in_time) as env,
                started(store_command(folder, command, "s3://runs/k"), env=env) as victim,
            ):
                if victim.wait() == 0:
                    break
            shutil.rmtree("check", ignore_errors=True)
            (check := sync.SHA1Store("check")).pull("s3://runs/k")
            assert check.verify() == sync.SHA1Store(folder).verify() == []
        assert attempt > 2
    new = sync.SHA1Store("new")
    assert_same([new.get(each.sha1) for each in new.history("run")], states[::-1])


def wrong_access():
    (store := sync.SHA1Store("own")).add([1])
    with pytest.raises(StoreError, match=r"s3://runs/nothing; check the name"):
        store.pull("s3://runs/nothing")
    os.environ["AWS_SECRET_ACCESS_KEY"] = "wrong"
    with pytest.raises(StoreError, match=r"(?s)403.*AWS_ variables"):
        store.push("s3://runs/refused")
    done = run(
        [*ASYNCLUSTER, "master", "--port", 0, "--store", "empty", "--replica", "s3://runs/a"], check=False
    )
    assert done.returncode == 1 and "AWS_ variables" in done.stderr and "Traceback" not in done.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("done")
