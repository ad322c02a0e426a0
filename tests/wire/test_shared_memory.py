import asyncio
import fcntl
import mmap
import os
import resource
import signal
import stat
import sys

import numpy as np
import psutil
import pytest
from actors import BlockingProbe, Gate, Probe
from support import eventually, is_running, read_until, run_script, soon, started, write

import asyncluster
from asyncluster._wire import frames
from asyncluster._wire.shm import files, receiver, sender

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere all bytes go over TCP")

SIZE = 2 << 20


def filled(value, size=SIZE):
    return np.full(size, value, np.uint8)


def is_mapped(array):
    address = array.ctypes.data
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= address < end:
                return "memfd:asyncluster" in line


def arena_path():
    (arena,) = sender._arenas
    return f"/proc/self/fd/{arena.file.fileno()}"


def arena_bytes():
    return os.stat(arena_path()).st_blocks * 512


@pytest.fixture
async def actor(cluster):
    """An actor with which both directions have been opened."""
    actor = await Probe()
    await actor.echo(filled(0))
    return actor


async def test_large_buffers_arrive_mapped_and_their_memory_is_reused(actor):
    for value in range(20):
        assert await actor.run(is_mapped, filled(value))
        echoed = await actor.echo(filled(value))
        assert is_mapped(echoed) and (echoed == value).all()
    assert arena_bytes() < 3 * SIZE
    assert not await actor.run(is_mapped, filled(1, 100_000))


async def test_values_that_are_kept_never_change_however_many_there_are(actor):
    count = receiver.MAX_MAPPED + 10
    await asyncio.gather(*(actor.note(filled(value)) for value in range(count)))
    kept = [await actor.echo(filled(value)) for value in range(count)]
    assert [(array.min(), array.max()) for array in kept] == [(value, value) for value in range(count)]
    assert sum(map(is_mapped, kept)) == receiver.MAX_MAPPED
    extremes = await actor.run_on_self(lambda self: [(a.min(), a.max()) for a in self.notes])
    assert extremes == [(value, value) for value in range(count)]


async def test_a_slot_is_not_reused_while_its_frame_waits_unread(actor, tmp_path):
    gate = Gate(tmp_path)
    held = actor.hold(gate)
    await soon(gate.is_reached)
    array, calls = filled(0), []
    for value in range(10):
        array[:] = value
        calls.append(actor.run(np.unique, array))
    gate.open()
    await held
    assert [list(await call) for call in calls] == [[value] for value in range(10)]


async def test_a_receiver_that_writes_in_place_gets_copies_from_then_on(actor):
    def bump(array):
        mapped = is_mapped(array)
        array += 1
        return mapped, int(array.min()), int(array.max())

    assert [await actor.run(bump, filled(7)) for _ in range(3)] == [(True, 8, 8), *2 * [(False, 8, 8)]]


async def test_one_written_byte_does_not_show_in_the_slots_next_value(actor):
    await actor.run(lambda array: array.__setitem__(12345, 99), filled(1))
    assert [await actor.run(np.unique, filled(2)) for _ in range(3)] == [2, 2, 2]


async def test_a_result_outlives_its_actor_even_if_it_is_read_after_the_death(actor):
    pid = await actor.pid()
    first = await actor.run(filled, 3)
    second = actor.run(filled, 4)
    actor.run(lambda: os.kill(os.getpid(), signal.SIGKILL)).add_done_callback(lambda call: call.exception())
    eventually(lambda: not is_running(pid))  # this loop reads nothing meanwhile
    assert (await second == 4).all() and (first == 3).all()


async def test_idle_slots_and_those_of_dead_receivers_go_back_to_the_system(cluster, monkeypatch):
    monkeypatch.setattr(sender, "IDLE_SECONDS", 0.05)
    survivor, keeper = await Probe(), await Probe()
    for each in survivor, keeper, keeper:
        await each.note(filled(1))
    assert arena_bytes() >= SIZE
    await asyncluster.kill(keeper)
    await soon(lambda: arena_bytes() == 0)


async def test_only_its_owner_can_open_the_arena(actor):
    assert stat.S_IMODE(os.stat(arena_path()).st_mode) == 0o400
    assert os.stat(arena_path()).st_nlink == 0


@pytest.mark.parametrize("limit", ["0", "1", "plenty"])
async def test_bytes_go_over_tcp_where_shared_memory_is_off_or_full(cluster, monkeypatch, limit):
    monkeypatch.setenv(files.LIMIT_VARIABLE, limit)
    actor = await Probe()
    for value in range(3):
        assert await actor.run(lambda a: (is_mapped(a), a.min()), filled(value)) == (False, value)


async def test_bytes_go_over_tcp_where_the_system_refuses_the_memory(actor):
    await actor.run(resource.setrlimit, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    echoed = await actor.echo(filled(5))
    assert (echoed == 5).all() and not is_mapped(echoed)


def test_an_offer_that_names_another_file_is_passed_over(tmp_path):
    offered = receiver.ShmReceiver()
    with open(tmp_path / "other", "w") as other:
        offered.accept(files.OFFER.pack(os.getpid(), other.fileno(), 1 << 62, b"0" * 16))
    with pytest.raises(frames.ProtocolError):
        offered.take(files.PLACE.pack(1 << 62, 0, 4096), [10])


def test_a_forked_child_keeps_its_values_while_the_parent_goes_on(tmp_path):
    source = """
        import os, numpy as np
        from asyncluster import sync

        @sync.remote_class
        class Maker:
            def make(self, value):
                return np.full(1 << 20, value, np.uint8)

        with sync.connect():
            maker = Maker()
            maker.make(0)
            inherited = maker.make(1)
            waiting, go = os.pipe()
            if not (pid := os.fork()):
                os.read(waiting, 1)
                print(np.unique(inherited), np.unique(maker.make(2)), np.unique(maker.make(3)), flush=True)
                os._exit(0)
            inherited[:10] = 9
            del inherited
            assert all(maker.make(value).max() == value for value in range(4, 10))
            os.write(go, b".")
            os.waitpid(pid, 0)
    """
    assert run_script(tmp_path, source) == "[1] [2] [3]\n"


def test_nothing_is_left_after_kill_9(tmp_path):
    source = """
        import sys, numpy as np
        from asyncluster import sync

        @sync.remote_class
        class Keeper:
            def keep(self, value):
                self.value = value

        sync.connect()
        keeper = Keeper()
        for _ in range(2):
            keeper.keep(np.ones(1 << 20))
        print(open("/proc/self/maps").read())
        sys.stdin.read()
    """

    def users(name):
        found = []
        for process in psutil.process_iter():
            try:
                found += [process for each in process.memory_maps() if name in each.path]
            except psutil.Error:
                continue
        return found

    with started([sys.executable, write(tmp_path / "script.py", source)]) as script:
        name = read_until(script, r"memfd:(asyncluster-\w+)")[1]
        assert len(users(name)) == 2 and not [each for each in os.listdir("/dev/shm") if name in each]
        script.kill()
        eventually(lambda: not users(name))


def test_a_value_stays_as_it_is_in_a_child_that_closes_its_descriptors(blocking_cluster):
    actor = BlockingProbe()
    *_, kept = [actor.run(np.full, 200_000, 1) for _ in range(3)]
    assert receiver._leases
    signals = mmap.mmap(-1, 1)
    if not (pid := os.fork()):
        os.closerange(3, 1024)
        signals[0] = 1
        eventually(lambda: signals[0] == 2)
        os._exit(int(kept.max()))
    eventually(lambda: signals[0])
    del kept, _
    for _ in range(5):
        actor.run(np.full, 200_000, 7)
    signals[0] = 2
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [("mmap.MADV_REMOVE", 9999), ("mmap.MADV_REMOVE", mmap.MADV_NORMAL), ("fcntl.F_RDLCK", fcntl.F_UNLCK)],
    ids=["pages cannot be given back", "that is ignored", "locks are ignored"],
)
def test_where_any_part_of_shared_memory_fails_values_go_over_tcp(blocking_cluster, monkeypatch, name, value):
    monkeypatch.setattr(name, value)
    actor = BlockingProbe()
    assert [actor.run(np.sum, np.ones(200_000)) for _ in range(3)] == [200_000] * 3
    assert not sender._arenas


def test_large_values_can_be_sent_while_the_process_exits(blocking_cluster, tmp_path):
    script = """
    import atexit, sys

    atexit.register(lambda: print(actor.total(np.ones(1 << 20))))  # which runs after all of asyncluster's

    import numpy as np
    from asyncluster import sync

    @sync.remote_class
    class Actor:
        def total(self, array):
            return int(array.sum())

    sync.connect(sys.argv[1])
    actor = Actor()
    print([actor.total(np.ones(1 << 20)) for _ in range(3)][-1])
    """
    assert run_script(tmp_path, script, blocking_cluster.address) == "1048576\n" * 2
