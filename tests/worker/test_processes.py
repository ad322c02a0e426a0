import asyncio
import ctypes
import gc
import importlib
import os
import signal
import subprocess
import sys
import types

import numpy as np
import psutil
import pytest
import requests
from actors import Gate, Probe
from support import (
    descendants,
    eventually,
    is_running,
    master_process,
    read_until,
    run_script,
    soon,
    started,
    worker_process,
    write,
)

import asyncluster
from asyncluster import ActorDiedError, LocalCluster, ResourceError
from asyncluster._wire import http
from asyncluster._worker import hardware, logs, memory, meter
from asyncluster._worker.hosting import MEMORY_CHECK_SECONDS

# Starts a child, a daemon with its own session and no environment, and a forked daemon.
SPAWN_FAMILY = """
def spawn_family():
    import os, subprocess, time
    child = subprocess.Popen(["sleep", "300"])
    daemon = subprocess.run(
        ["sh", "-c", "sleep 300 >/dev/null 2>&1 & echo $!"], env={"PATH": os.defpath},
        start_new_session=True, capture_output=True,
    )
    if not (forked := os.fork()):
        os.setsid()
        time.sleep(300)
        os._exit(0)
    return [os.getpid(), child.pid, int(daemon.stdout), forked]
"""


def spawn_family_in(actor):
    return actor.run(lambda source: exec(source, scope := {}) or scope["spawn_family"](), SPAWN_FAMILY)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (lambda: ctypes.string_at(0), "was killed by SIGSEGV"),
        (lambda: os.execlp("sleep", "sleep", "300"), "closing its link to the worker"),
        (lambda: os._exit(7), "exited with code 7"),
        (lambda: sys.exit(3), "exited with code 3"),
        (lambda: sys.exit(), "exited with code 0"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: signal.raise_signal(signal.SIGTERM), "was killed by SIGTERM"),
        (lambda: signal.raise_signal(signal.SIGINT), "was killed by SIGINT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_crash_fails_every_pending_call_with_who_why_and_the_last_lines(cluster, ending, cause):
    actor = Probe()
    # Another method than the next, or its reply might be held to share a write, and die with the job.
    finished = actor.run_on_self(
        lambda _: print("loading 1%\rloading 99%\nlast words \udcff".encode(errors="replace").decode())
    )
    calls = [actor.run(ending), actor.add_one(1), actor.note_async(1)]
    assert await finished is None
    for call in [*calls, actor.add_one(1)]:
        with pytest.raises(
            ActorDiedError, match=rf"(?s)actor Probe .*{cause}.*\nloading 99%\nlast words"
        ) as raised:
            await call
    assert raised.value.job_id == (await asyncluster.info(actor)).job_id
    assert (await cluster.client.status()).vacant_cpus == 4


async def test_sys_exit_ends_an_actor_from_async_code_and_despite_its_threads(cluster):
    async def in_method(self):
        import threading

        threading.Thread(target=threading.Event().wait).start()
        sys.exit("the reason")

    async def in_callback(self):
        asyncio.get_running_loop().call_soon(sys.exit, 4)
        await asyncio.Event().wait()

    with pytest.raises(ActorDiedError, match=r"(?s)exited with code 1.*the reason"):
        await Probe().run_async(in_method)
    with pytest.raises(ActorDiedError, match="exited with code 4"):
        await Probe().run_async(in_callback)


@pytest.mark.parametrize("where", ["job", "child"])
async def test_max_memory_counts_the_job_and_its_children(cluster, where):
    program = "import time; data = b'x' * (300 << 20); time.sleep(300)"
    actor = Probe.options(max_memory="200MiB")()
    assert await actor.run(lambda: len(np.ones(50 << 20, "B"))) == 50 << 20
    with pytest.raises(ActorDiedError, match="past its max_memory of 200 MiB"):
        await (
            actor.run(exec, program)
            if where == "job"
            else actor.run(subprocess.run, [sys.executable, "-c", program])
        )


async def test_killing_a_job_leaves_none_of_its_descendants_and_spares_other_jobs(cluster):
    doomed, spared = Probe(), Probe()
    family, others = await spawn_family_in(doomed), await spawn_family_in(spared)
    assert all(map(is_running, family))
    os.kill(family[0], signal.SIGKILL)
    await soon(lambda: not any(map(is_running, family)))
    assert all(map(is_running, others))
    await asyncluster.stop(spared)
    await soon(lambda: not any(map(is_running, others)))


@pytest.mark.parametrize("also_fork_server", [False, True])
async def test_killing_a_worker_leaves_nothing_and_fails_its_calls(tmp_path, also_fork_server):
    environment = {"TMPDIR": str(tmp_path)}
    with (
        master_process() as master,
        worker_process(master.address, "--cpu-num", 2, env=environment) as worker,
    ):
        async with asyncluster.connect(master.address) as client:
            actor = Probe()
            family = await spawn_family_in(actor)
            call = (
                actor.run_async(lambda self: asyncio.sleep(300))
                if also_fork_server
                else actor.hold(Gate(tmp_path))
            )
            everything = [*descendants(worker.pid), *family]
            if also_fork_server:
                worker.send_signal(signal.SIGSTOP)
                psutil.Process(family[0]).parent().kill()
            worker.kill()
            with pytest.raises(ActorDiedError, match="was lost with its worker"):
                await call
            await soon(lambda: not any(map(is_running, everything)))
            assert (await client.status()).workers == ()
            assert also_fork_server or not list(tmp_path.glob("asyncluster-*"))


CLIENT = f"""
import asyncluster, os, sys, time
from asyncluster import sync
{SPAWN_FAMILY}
@sync.remote_class
class Actor:
    def family(self):
        return spawn_family()
    def spin(self):
        while True:
            pass

sync.connect(*sys.argv[1:])
actor = Actor()
family = actor.family()
sync.wrap(actor, wait=False).spin()
if not (child := os.fork()):  # outlives its parent, and must not keep its place in the cluster
    time.sleep(300)
print("ready", child, *family, flush=True)
time.sleep(300)
"""


@pytest.mark.parametrize("own_cluster", [True, False])
@pytest.mark.system
async def test_killing_a_client_leaves_nothing_although_its_forked_child_lives(tmp_path, own_cluster):
    async with LocalCluster(cpu_num=1) as cluster:
        command = [
            sys.executable,
            write(tmp_path / "client.py", CLIENT),
            *([] if own_cluster else [cluster.address]),
        ]
        with started(command, cwd=tmp_path) as client:
            child, *family = map(int, (await asyncio.to_thread(read_until, client, "ready (.*)"))[1].split())
            try:
                everything = [p for p in descendants(client.pid) if p.pid != child] + family
                client.kill()
                await soon(lambda: not any(map(is_running, everything)))
                assert await Probe().add_one(1) == 2
            finally:
                os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("also_fork_server", [False, True])
async def test_the_buffer_fills_and_refills_after_every_job_is_killed(also_fork_server):
    async with asyncluster.Master(0) as master, asyncluster.Worker(master.address, 4) as worker:
        async with asyncluster.connect(master.address) as client:
            await soon(lambda: len(worker._pool.warm) == 4)
            assert (await client.status()).total_cpus == 4
            survivor = await Probe()
            await soon(lambda: len(worker._pool.warm) == 4)
            pids = [job.pid for job in worker._pool.warm]
            for pid in [psutil.Process(pids[0]).ppid()] * also_fork_server + pids:
                os.kill(pid, signal.SIGKILL)
            assert await Probe().add_one(1) == 2
            await soon(lambda: len(worker._pool.warm) == 4)
            assert not {job.pid for job in worker._pool.warm} & set(pids)
            assert await survivor.add_one(1) == 2
            with pytest.raises(ActorDiedError):
                await survivor.run(os._exit, 1)


async def test_a_module_that_cannot_be_preloaded_is_named():
    with pytest.raises(ResourceError, match="cannot preload 'no_such_module': ModuleNotFoundError"):
        async with LocalCluster(cpu_num=1, workers=2, preload="no_such_module"):
            pass


async def test_preloaded_modules_are_there_and_the_fork_server_has_one_thread():
    async with LocalCluster(cpu_num=1, preload=["colorsys", "actors"]):
        loaded, parent = await Probe().run(lambda: ("colorsys" in sys.modules, os.getppid()))
        assert loaded and psutil.Process(parent).num_threads() == 1
        assert await Probe().run(gc.isenabled)  # it is off during the fork server's imports


def test_a_jobs_rehearsal_leaves_nothing_behind(tmp_path):
    source = """
        import asyncio, os, sys, threading
        import psutil
        from asyncluster._job.dry_run import dry_run

        def state():
            counts = psutil.Process().num_fds(), threading.active_count(), len(asyncio.all_tasks())
            return counts, dict(os.environ), [*sys.path], os.listdir()

        async def main():
            before = state()
            await dry_run()
            print(state() == before)

        asyncio.run(main())
    """
    assert run_script(tmp_path, source) == "True\n"


async def test_threads_follow_n_cpu_and_env_has_the_last_word(cluster):
    def threads():
        import threadpoolctl

        return os.environ["OMP_NUM_THREADS"], [
            pool["num_threads"] for pool in threadpoolctl.threadpool_info()
        ]

    assert await Probe.options(n_cpu=0.5)().run(threads) == ("1", [1])
    assert await Probe.options(n_cpu=3)().run(threads) == ("3", [3])
    actor = Probe.options(env={"OPENBLAS_NUM_THREADS": "2", "GREETING": "h\u00e9 $HOME"})()
    assert await actor.run(threads) == ("2", [2])
    assert await actor.run(subprocess.getoutput, 'echo "$GREETING"') == "h\u00e9 $HOME"


async def test_a_worker_whose_loop_stood_still_blames_nobody(monkeypatch, cluster):
    monkeypatch.setattr("asyncluster._master.scheduler.machine.HEARTBEAT_TIMEOUT", 2.5)
    actor = await Probe()
    asyncluster.sync.wrap(actor, wait=False).run(__import__("time").sleep, 3).result(timeout=20)
    await asyncio.sleep(asyncluster.master.TICK_SECONDS)
    assert len((await cluster.client.status()).workers) == 1
    assert await actor.add_one(1) == 2


def test_the_cpu_count_respects_affinity():
    program = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    program += "from asyncluster._worker.hardware import count_cpus; print(count_cpus())"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"1\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, 64),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "350000 100000\n"}, 3),
        ({"proc/self/cgroup": "0::/outside", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        (
            {
                "proc/self/cgroup": "4:memory:/m\n3:cpu,cpuacct:/pod",
                "sys/fs/cgroup/cpu,cpuacct/pod/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/pod/cpu.cfs_period_us": "100000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            2,
        ),
    ],
)
def test_the_cpu_count_respects_cgroup_quotas(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    for name, text in files.items():
        write(tmp_path / name, text)
    assert hardware.count_cpus(tmp_path) == expected


@pytest.mark.parametrize(
    ("visible", "expected"), [("2, 5", ("2", "5")), ("", ()), ("-1", ()), ("GPU-ab,x,1", ("GPU-ab",))]
)
def test_a_worker_offers_the_gpus_that_it_is_allowed(monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert hardware.find_gpus(None) == expected
    assert hardware.find_gpus([1, 0]) == hardware.find_gpus("1, 0") == ("1", "0")
    with pytest.raises(TypeError, match="takes device ids"):
        hardware.find_gpus(2)


def test_a_script_that_never_disconnects_leaves_nothing(tmp_path):
    source = "from asyncluster import sync; sync.connect(); a = sync.remote_class(dict)(); input('ready\\n')"
    with started([sys.executable, write(tmp_path / "script.py", source)]) as script:
        read_until(script, "ready")
        everything = descendants(script.pid)
        assert script.communicate("\n")[0] == "" and script.returncode == 0
        eventually(lambda: everything and not any(map(is_running, everything)))


async def test_a_large_reply_outlives_a_sys_exit_right_behind_it(cluster):
    actor = Probe()
    large, exiting = actor.run(np.ones, 1 << 20), actor.run(sys.exit)
    assert (await large).all()
    with pytest.raises(ActorDiedError):
        await exiting


async def test_a_worker_out_of_descriptors_keeps_its_actors_and_its_limits():
    with master_process() as master, worker_process(master.address, "--cpu-num", 3) as worker:
        async with asyncluster.connect(master.address) as client:
            dying, living, greedy = await asyncio.gather(Probe(), Probe(), Probe.options(max_memory=200)())
            process = psutil.Process(worker.pid)
            limits = process.rlimit(psutil.RLIMIT_NOFILE)
            process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
            with pytest.raises(ActorDiedError, match="exited with code 1"):
                await dying.run(os._exit, 1)
            await asyncio.sleep(2 * MEMORY_CHECK_SECONDS)  # let a check run short too
            process.rlimit(psutil.RLIMIT_NOFILE, limits)
            assert await living.add_one(1) == await Probe().add_one(1) == 2
            with pytest.raises(ActorDiedError, match="max_memory"):
                await greedy.run(exec, "import time; data = b'x' * (300 << 20); time.sleep(300)")
            assert len((await client.status()).workers) == 1


def fail_once(monkeypatch, owner, name):
    """Have the next call fail as the late import of an extension module does without a descriptor."""
    original = getattr(owner, name)

    def fail(*_):
        monkeypatch.setattr(owner, name, original)
        raise ImportError("cannot open shared object file: Too many open files")

    monkeypatch.setattr(owner, name, fail)
    return lambda: getattr(owner, name) is original


@pytest.mark.parametrize(
    ("owner", "name"), [(memory, "resident_bytes"), (logs.Logs, "enforce"), (meter.Meter, "report")]
)
async def test_a_workers_rounds_go_on_after_one_ran_short(cluster, monkeypatch, owner, name):
    actor = await Probe.options(max_memory=1000)()
    for _ in range(2):
        await soon(fail_once(monkeypatch, owner, name))
    assert await actor.add_one(1) == 2


async def test_an_http_port_that_ran_short_at_its_first_visit_still_serves(cluster, monkeypatch):
    monkeypatch.setattr(http, "importlib", types.SimpleNamespace(import_module=importlib.import_module))
    has_failed = fail_once(monkeypatch, http.importlib, "import_module")
    reply = await asyncio.to_thread(requests.get, cluster.dashboard_url, timeout=30)
    assert has_failed() and reply.ok


def test_a_timer_that_is_due_after_the_interpreter_has_ended_does_no_harm(tmp_path):
    source = """
        import asyncio, ctypes
        from asyncluster._runtime import io_thread

        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(600_000), None)  # like torch's slow destructors
        io_thread.call_soon(io_thread.loop().call_later, 0.3, int)
        io_thread.block(asyncio.sleep(0))
    """
    assert run_script(tmp_path, source) == ""
