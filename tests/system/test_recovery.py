"""Losing and regaining masters and workers, with real processes."""

import asyncio
import os
import signal
import sys

import pytest
from actors import Gate, Probe
from durable import Diary, ExactDiary, Processes, crash, reach
from support import ASYNCLUSTER, eventually, is_running, read_until, run, soon, started, write

import asyncluster
from asyncluster import ActorDiedError, NotConnectedError
from asyncluster._caller import session


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as running:
        running.start_master()
        yield running


async def test_a_new_master_gets_workers_clients_names_detached_actors_and_waiting_ones(processes, tmp_path):
    processes.start_worker(cpus=3)
    leave_one = f"""
        from asyncluster import sync

        @sync.remote_class(name="left", detached=True, max_restarts=1)
        class Left:
            word = "here"

        with sync.connect({processes.address!r}):
            Left()
    """
    run([sys.executable, write(tmp_path / "script.py", leave_one)], cwd=tmp_path)
    async with asyncluster.connect(processes.address) as client:
        named, dropped = await Probe.options(name="named")(), await Probe()
        waiting, behind = Probe("was waiting"), Probe.options(n_cpu=3)()
        await reach(behind, state="pending")
        before = await client.status()

        processes.kill_master()
        assert [await named.note(n) for n in range(50)] == list(range(1, 51))
        del dropped
        made_meanwhile = Probe.options(n_cpu=0)("made meanwhile")
        asking = asyncio.ensure_future(asyncluster.get_actor("left"))
        processes.start_master()

        left = asyncluster.sync.unwrap(await asking)
        assert await left.word == "here" and await asyncluster.get_actor("named") == named
        assert (await waiting.value, await made_meanwhile.value) == ("was waiting", "made meanwhile")
        after = await client.status()
        assert (after.workers, after.clients) == (before.workers, before.clients)
        assert (await asyncluster.info(behind)).state == "pending"
        with pytest.raises(ValueError, match="taken"):
            await Probe.options(name="left")()
        await crash(left)  # long after its creator has gone
        assert await left.word == "here"


async def test_deaths_while_the_master_is_away_are_dealt_with_when_it_is_back(processes):
    processes.start_worker()
    async with asyncluster.connect(processes.address):
        diary, mortal = await ExactDiary(), await Probe()
        await diary.write("before")
        pids = [(await asyncluster.info(actor)).pid for actor in (diary, mortal)]
        processes.kill_master()
        unsaved = diary.write("meanwhile")
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        with pytest.raises(ActorDiedError, match=r"master.*is away"):
            await mortal.add_one(1)
        processes.start_master()
        assert await unsaved == 2 and await diary.entries == ["before", "meanwhile"]
        assert "SIGKILL" in (await asyncluster.info(mortal)).cause
        assert (await asyncluster.info(diary)).restarts == 1


async def test_a_worker_may_start_first_and_all_ends_when_no_master_comes_in_time(tmp_path):
    with Processes(tmp_path, "--master-timeout", 0.5) as processes:
        with started([*ASYNCLUSTER, "worker", "--address", processes.address]) as worker:
            read_until(worker, r"Connection refused.*Waiting up to 300 s")
            processes.start_master()
            read_until(worker, "has joined")
            async with asyncluster.connect(processes.address) as client:
                pid = await (actor := Probe()).pid()
                processes.kill_master()
                with pytest.raises(NotConnectedError, match=r"lost the master.*gave up after 0\.5 s"):
                    await client.status()
                with pytest.raises(NotConnectedError):
                    await actor.pid()
            assert worker.wait(20) == 1 and not is_running(pid)


async def test_keep_cluster_lets_a_master_be_replaced_in_good_order(tmp_path):
    with Processes(tmp_path, "--keep-cluster") as processes:
        processes.start_master()
        worker = processes.start_worker()
        async with asyncluster.connect(processes.address):
            pid = await (actor := Probe()).pid()
            processes.master.terminate()
            assert processes.master.wait(20) == 0
            processes.start_master()
            await reach(actor, state="alive", pid=pid)
            processes.kill_master()
        eventually(lambda: not is_running(pid))  # its creator told the worker
        processes.start_master()
        read_until(processes.master, "joined")
        run([*ASYNCLUSTER, "stop", "--address", processes.address])
        assert worker.wait(20) == 0


async def test_deaths_while_the_master_stands_still_fail_no_call(processes):
    """On waking, it may answer the caller before it has read its worker's news."""
    worker = processes.start_worker()
    async with asyncluster.connect(processes.address):
        diary = await ExactDiary()
        pid, peer = (await asyncluster.info(diary)).pid, session.current()._master
        for process in worker, processes.master:
            process.send_signal(signal.SIGSTOP)
        os.kill(pid, signal.SIGKILL)
        call = diary.write("once")
        await soon(lambda: peer.expected)
        processes.master.send_signal(signal.SIGCONT)
        await soon(lambda: not peer.expected)
        worker.send_signal(signal.SIGCONT)
        assert await call == 1


async def test_an_actor_comes_back_on_another_worker_with_its_state(processes):
    doomed = processes.start_worker()
    async with asyncluster.connect(processes.address):
        diary = await ExactDiary()
        await diary.write("kept")
        first = (await asyncluster.info(diary)).worker
        doomed.kill()
        call = diary.write("waited")
        await reach(diary, state="restarting")
        processes.start_worker()
        assert await call == 2
        info = await asyncluster.info(diary)
        assert info.worker != first and f"lost with its worker, {first}" in info.restart_cause
        assert "lost with its worker" in run([*ASYNCLUSTER, "status", "--address", processes.address]).stdout


async def test_a_draining_worker_hands_its_actors_over_and_no_call_is_lost(processes, tmp_path):
    draining, gate = processes.start_worker(), Gate(tmp_path)
    async with asyncluster.connect(processes.address) as client:
        diary, mortal = await Diary.options(max_restarts=1)(), await Probe()
        first = (await asyncluster.info(diary)).worker
        processes.start_worker()
        calls = [diary.write_and_hold(0, gate)]
        await soon(gate.is_reached)
        draining.terminate()
        await reach(mortal, state="dead")
        assert [worker.draining for worker in (await client.status()).workers] == [True, False]
        assert (await asyncluster.info(await Probe.options(n_cpu=0)())).worker != first
        gate.open()
        while draining.poll() is None:
            calls.append(diary.write(len(calls)))
            await asyncio.sleep(0.001)
        assert await asyncio.gather(*calls) == list(range(1, len(calls) + 1)) and draining.returncode == 0
        assert await diary.entries == list(range(len(calls)))
        await crash(diary)  # the move has not used up its one restart


async def test_an_actor_that_is_stuck_when_the_grace_is_over_moves_with_its_last_checkpoint(
    processes, tmp_path
):
    draining, gate = processes.start_worker("--drain-seconds", 0.3), Gate(tmp_path)
    async with asyncluster.connect(processes.address):
        diary = await ExactDiary()
        await diary.write("kept")
        stuck = diary.write_and_hold("again", gate)
        await soon(gate.is_reached)
        draining.terminate()
        assert "time for that was up" in (await reach(diary, state="restarting")).restart_cause
        gate.open()
        processes.start_worker()
        assert await stuck == 2
