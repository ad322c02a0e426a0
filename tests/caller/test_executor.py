import asyncio
import concurrent.futures
import functools
import os
import time

import joblib
import numpy as np
import pytest
from actors import Gate, wait_for_file
from support import eventually, run_script

import asyncluster.compat.joblib
from asyncluster import Executor


def hold(gate):
    gate.mark_reached()
    wait_for_file(gate.opened)
    return "released"


def test_submit_and_map_take_any_callable(blocking_cluster):
    with Executor() as executor:
        numbers = [1]
        futures = [executor.submit(int, "7", base=8), executor.submit(functools.partial(pow, 2), 3)]
        for _ in range(2):
            numbers.append(1)
            futures.append(executor.submit(lambda: sum(numbers)))
        assert list(executor.map(divmod, [7, 9], [2, 4], chunksize=5)) == [(3, 1), (2, 1)]
        assert isinstance(executor.submit(divmod, 1, 0).exception(), ZeroDivisionError)
    assert all(isinstance(each, concurrent.futures.Future) and each.done() for each in futures)
    assert [each.result() for each in futures] == [7, 8, 2, 3]


def test_only_a_call_that_is_not_running_can_be_cancelled(blocking_cluster, tmp_path):
    gate, ended = Gate(tmp_path), []
    with Executor(1) as executor:
        running, queued = executor.submit(hold, gate), executor.submit(hold, other := Gate(tmp_path, "other"))
        running.add_done_callback(ended.append)
        eventually(gate.is_reached)
        assert running.running() and not running.cancel() and not queued.running() and queued.cancel()
        assert concurrent.futures.wait([running, queued], timeout=0) == ({queued}, {running})
        gate.open()
    assert running.result() == "released" and ended == [running] and not other.is_reached()


def test_map_has_a_timeout_and_shutdown_can_cancel(blocking_cluster, tmp_path):
    executor, gate = Executor(1), Gate(tmp_path)
    results = executor.map(hold, [gate], timeout=0.05)
    eventually(gate.is_reached)
    with pytest.raises(TimeoutError):
        next(results)
    queued = executor.submit(abs, 1)
    executor.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    gate.open()
    executor.shutdown()
    assert queued.cancelled()


def test_shutdown_takes_back_calls_that_were_sent_ahead(blocking_cluster, tmp_path):
    executor, gate = Executor(1), Gate(tmp_path)
    futures = [executor.submit(hold, gate) if n == 3000 else executor.submit(abs, n) for n in range(3200)]
    eventually(gate.is_reached)
    executor.shutdown(wait=False, cancel_futures=True)
    eventually(lambda: all(each.cancelled() for each in futures[3001:]))
    assert futures[2999].result() == 2999
    gate.open()
    assert futures[3000].result() == "released"


def test_one_process_runs_calls_in_order_although_slow_ones_have_others_recalled(blocking_cluster):
    def note_time(number):
        if number % 250 == 0:
            time.sleep(0.05 + number % 7 * 0.006)
        return time.monotonic()

    with Executor(1) as executor:
        times = [each.result() for each in [executor.submit(note_time, n) for n in range(3000)]]
    assert times == sorted(times)


def test_a_remote_function_keeps_its_options(blocking_cluster):
    function = asyncluster.remote_function(os.getenv, env={"WHERE": "own"})
    assert Executor(timeout=60).submit(function, "WHERE").result() == "own"
    assert Executor(env={"WHERE": "given"}).submit(function, "WHERE").result() == "given"


def test_joblib_times_each_task_and_keeps_its_processes(blocking_cluster):
    with joblib.parallel_config(backend="asyncluster", timeout=60):
        pids = {
            pid
            for _ in range(5)
            for pid in joblib.Parallel(2)(joblib.delayed(os.getpid)() for _ in range(50))
        }
        assert len(pids) <= 2 and joblib.parallel.get_active_backend()[0].compute_batch_size() == 1


def test_max_workers_limits_the_processes(blocking_cluster):
    with Executor(2) as executor:
        assert len(set(executor.map(lambda _: time.sleep(0.03) or os.getpid(), range(12)))) == 2
    with pytest.raises(ValueError, match="max_workers"):
        Executor(0)


async def test_a_loop_can_use_it(cluster):
    assert await asyncio.get_running_loop().run_in_executor(Executor(n_cpu=0.5), pow, 2, 5) == 32


def test_a_program_ends_only_after_its_calls(tmp_path):
    script = """
        import pathlib, time, asyncluster

        asyncluster.sync.connect()
        executor = asyncluster.Executor()
        executor.submit(lambda: time.sleep(0.2) or pathlib.Path("done").touch())
        executor.shutdown(wait=False)
    """
    assert run_script(tmp_path, script) == "" and (tmp_path / "done").exists()


def test_joblib_runs_in_the_cluster(blocking_cluster):
    with joblib.parallel_config(backend="asyncluster", env={"WHERE": "there"}):
        assert joblib.effective_n_jobs(-1) == 4
        assert joblib.Parallel()(joblib.delayed(np.sqrt)(n * n) for n in range(300)) == list(range(300))
        assert set(joblib.Parallel(2)(joblib.delayed(os.getenv)("WHERE") for _ in range(5))) == {"there"}
        with pytest.raises(ZeroDivisionError):
            joblib.Parallel()(joblib.delayed(lambda n: time.sleep(60 * n) or 1 / n)(n) for n in range(9))
    eventually(lambda: blocking_cluster.client.status().vacant_cpus == 4)
