import asyncio
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import requests
from actors import BlockingProbe, Probe
from support import eventually, soon

import asyncluster
from asyncluster import ActorDiedError, logserver, sync
from asyncluster._wire.inquiries import find_tail
from asyncluster._worker import logs

Talker = BlockingProbe.options(n_cpu=0)


@pytest.fixture
def small_logs(tmp_path):
    """A cluster that keeps 128 KiB of each actor's output, and 256 KiB in all."""
    limits = {"max_log_bytes": "128KiB", "max_total_log_bytes": 256 << 10}
    with sync.Master(0) as master, sync.Worker(master.address, 1, log_dir=tmp_path, **limits):
        with sync.connect(master.address):
            yield


@pytest.fixture(autouse=True)
def no_echo(monkeypatch):
    monkeypatch.setenv("ASYNCLUSTER_ECHO", "0")


def tail(actor, **query):
    return requests.get(sync.info(actor).log_url, params=query).json()["log"]


def download(actor):
    return requests.get(sync.info(actor).download_url).content


def count_to(actor, stop, start=0):
    actor.run(print, "\n".join(f"{n:09}" for n in range(start, stop)))


def visit(url, request=None):
    """Send a request, and leave the answer unread."""
    parts = urlsplit(url)
    sock = socket.create_connection((parts.hostname, parts.port), timeout=20)
    sock.sendall(
        f"GET {parts.path}?{parts.query} HTTP/1.1\r\nHost: x\r\n\r\n".encode() if request is None else request
    )
    return sock


def test_the_log_is_exactly_what_was_written_and_is_there_when_the_call_returns(blocking_cluster):
    def write_in_every_way():
        print("print")
        print("stderr", file=sys.stderr)
        os.write(1, b"descriptor\n")
        ctypes.CDLL(None).printf(b"C library\n")
        subprocess.run(["echo", "child"])
        print("no newline", end="")

    actor = Talker()
    assert tail(actor) == ""
    actor.run(write_in_every_way)
    with pytest.raises(KeyError):
        actor.fail(KeyError("goes to the caller"))
    expected = "print\nstderr\ndescriptor\nC library\nchild\nno newline"
    assert tail(actor) == expected
    assert tail(actor, lines=2) == "child\nno newline" and tail(actor, lines=0) == ""
    sync.stop(actor)
    answer = requests.get(sync.info(actor).download_url)
    assert answer.text == expected and answer.headers["Content-Disposition"].startswith("attachment")


def test_a_log_survives_kill_9_and_odd_output_breaks_nothing(blocking_cluster):
    odd = b"\xff\xfe caf\xc3\xa9 <b>\0\n 10%\r 50%\r100%\n"
    actor = Talker()
    actor.run(os.write, 1, odd)
    assert tail(actor) == odd.decode(errors="replace")
    actor.run(lambda: print("x" * (9 << 20), end="!"))
    with pytest.raises(ActorDiedError, match="SIGKILL"):
        actor.run(lambda: os.kill(os.getpid(), signal.SIGKILL))
    answer = requests.get(sync.info(actor).log_url).json()
    assert answer["log"] == "x" * ((4 << 20) - 1) + "!" and "cut" in answer["message"]
    assert download(actor) == odd + b"x" * (9 << 20) + b"!"


async def test_the_tail_of_a_huge_log_reads_no_more_than_that_of_a_small_one(tmp_path):
    async def bytes_read(hole):
        with open(path := tmp_path / str(hole), "wb") as file:
            file.seek(hole)
            file.write(b"line\n" * 100_000)
        log, sizes = logs.Log(str(path)), []

        async def read(offset, size):
            sizes.append(len((piece := await log.read(offset, size)).data))
            return piece

        for lines in (1, 500, 13107, 13108, 99_999):  # 13,107 of them just fit the first read
            start, end = await find_tail(read, lines, 1 << 50)
            assert (end, end - start) == (hole + 500_000, 5 * lines)
        return sum(sizes)

    assert await bytes_read(1 << 36) == await bytes_read(2 << 20)


@pytest.mark.parametrize("can_punch_holes", [True, False])
def test_a_log_is_bounded_and_keeps_its_newest_lines(small_logs, tmp_path, monkeypatch, can_punch_holes):
    if not can_punch_holes:
        monkeypatch.setattr(logs, "punch_hole", lambda *_: False)
    actor = Talker()
    for stop in (100_000, 200_000):
        with monkeypatch.context() as patch:  # without holes, what is written during a cut is lost
            patch.setattr(logs.Logs, "sweep", lambda _: [])
            count_to(actor, stop, stop - 100_000)
        eventually(lambda: disk_use(tmp_path) <= 136 << 10 and len(download(actor)) <= 128 << 10)
        numbers = list(map(int, download(actor).split(b"\n")[:-1]))
        assert 5000 < len(numbers) < 13_108 and numbers == list(range(stop - len(numbers), stop))
    actor.run(print, "more")
    assert tail(actor, lines=2) == "000199999\nmore\n"


def disk_use(folder):
    try:
        return sum(path.stat().st_blocks for path in Path(folder).iterdir()) * 512
    except FileNotFoundError:
        return float("inf")


def test_a_workers_logs_are_bounded_and_those_of_ended_actors_go_first(small_logs, tmp_path):
    ended, quiet, loud = Talker(), Talker(), [Talker() for _ in range(3)]
    count_to(ended, 10_000)
    quiet.run(print, "kept")
    sync.stop(ended)
    assert len(download(ended)) == 100_000
    for actor in loud:
        count_to(actor, 12_000)
    eventually(lambda: requests.get(sync.info(ended).log_url).status_code == 400)
    eventually(lambda: disk_use(tmp_path) <= 284 << 10)  # each file begins and ends within a block
    assert tail(quiet) == "kept\n" and {tail(actor, lines=1) for actor in loud} == {"000011999\n"}


async def test_an_actor_that_comes_back_goes_on_with_its_log(tmp_path):
    shelf = logs.Logs(tmp_path, 1 << 20, 1 << 20)
    for epoch, text in enumerate(("first\n", "", "second\n")):
        with open(shelf.open("job", epoch).path, "a") as file:
            file.write(text)
        shelf.close("job")
    assert (await shelf.read("job", 0, 100)).data == b"first\nsecond\n"
    lives = [await shelf.get("job").read_life(epoch, 1, 100) for epoch in range(4)]
    assert [life.known and life.data for life in lives] == [b"irst\n", b"", b"econd\n", False]


def test_a_stream_follows_resumes_and_ends_with_its_actor(blocking_cluster):
    def events(answer):
        for line in answer.iter_lines(chunk_size=None, delimiter=b"\n\n"):
            if line:
                yield dict(field.split(": ", 1) for field in line.decode().split("\n"))

    actor = Talker()
    actor.run(print, "old\nrecent")
    url = sync.info(actor).log_url.replace("get-log", "stream-log")
    with requests.get(url, params={"lines": 1}, stream=True) as answer:
        assert answer.headers["Content-Type"].startswith("text/event-stream")
        stream = events(answer)
        assert next(stream) == {"id": "11", "data": '"recent\\n"'}
        actor.run(os.write, 1, b"a\rb \xc3")
        assert json.loads(next(stream)["data"]) == "a\rb "
        actor.run(os.write, 1, b"\xa9")
        sync.kill(actor)
        assert list(stream) == [{"id": "17", "data": '"\\u00e9"'}, {"event": "end", "data": "null"}]
    assert json.loads(next(events(requests.get(url, headers={"Last-Event-ID": "11"})))["data"]) == "a\rb é"


def test_bad_requests_get_400_with_a_message_and_no_cors(blocking_cluster):
    info = sync.info(Talker())
    server = info.log_url.partition("/get-log")[0]
    bad_ids = ["", "0" * 32, "fork-server", "../../etc/passwd", f"{info.job_id}/../x", info.job_id[:8], "\0"]
    queries = [{}, *({"job_id": job_id} for job_id in bad_ids)]
    cases = [(route, query) for route in ("get-log", "download-log", "stream-log") for query in queries]
    for lines in ("", "-1", "1.5", "many", "٣", "9" * 5000, "1000001"):
        cases += [(route, {"job_id": info.job_id, "lines": lines}) for route in ("get-log", "stream-log")]
    for route, query in cases:
        answer = requests.get(f"{server}/{route}", params=query, headers={"Origin": "http://other.test"})
        assert answer.status_code == 400 and answer.json()["message"], (route, query)
        assert not [name for name in answer.headers if name.lower().startswith("access-control")]
    assert requests.post(info.log_url).status_code == 405


def test_slow_vanished_silent_and_garbled_visitors_hold_up_nobody(blocking_cluster, monkeypatch):
    monkeypatch.setattr(logserver, "MAX_CONNECTIONS", 8)
    actor = Talker()
    actor.run(lambda: print("x" * (30 << 20)))
    info = sync.info(actor)
    with visit(info.download_url) as slow, visit(info.log_url.replace("get-log", "stream-log")) as vanished:
        assert slow.recv(12) == vanished.recv(12) == b"HTTP/1.1 200"
        vanished.close()
        with visit(info.log_url, b"\x16\x03\x01 garbage\r\n\r\n") as garbled:
            assert b" 400 " in garbled.recv(100)
        silent = [visit(info.log_url, b"GET /get") for _ in range(12)]
        actor.run(print, "still printing")
        assert tail(actor, lines=1) == "still printing\n"
        monkeypatch.setattr(logserver, "SILENCE_SECONDS", 0.05)
        with visit(info.log_url, b"") as late:
            assert late.recv(1) == b""
        for sock in silent:
            sock.close()


async def test_the_log_server_runs_on_the_stock_loop_and_ends_with_its_worker():
    async with asyncluster.LocalCluster(1):
        actor = await Probe()
        await actor.run(print, "hello")
        info = await asyncluster.info(actor)
        assert (await asyncio.to_thread(requests.get, info.log_url)).json()["log"] == "hello\n"
        follower = visit(info.log_url.replace("get-log", "stream-log"))
        await asyncio.to_thread(follower.recv, 1)
    follower.close()
    await soon(lambda: not psutil.Process().net_connections("tcp"))


def test_bad_log_options_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match="at least '64KiB'"):
        asyncluster.Worker("localhost:1", max_log_bytes=100)
    with pytest.raises(ValueError, match="a size such as"):
        asyncluster.Worker("localhost:1", max_total_log_bytes="plenty")
    with pytest.raises(ValueError, match="a port is a number"):
        asyncluster.Worker("localhost:1", log_server_port=70_000)
