"""What a library needs to build its own face on ours."""

import concurrent.futures
import functools
import os
import queue

import numpy as np
import pytest
from actors import BlockingProbe, Gate, Probe
from support import eventually, is_running, run_script

import asyncluster
from asyncluster import Ref, sync
from asyncluster._serialization.parcels import ref_makers


def test_a_refs_callback_and_exception(blocking_cluster, tmp_path):
    actor, ended, gate = BlockingProbe(), queue.SimpleQueue(), Gate(tmp_path)
    held, failed = actor.hold.ref(gate), actor.fail.ref(KeyError("lost"))
    failed.add_done_callback(ended.put)
    with pytest.raises(TimeoutError):
        held.exception(0.01)
    gate.open()
    assert ended.get(timeout=20) == failed and isinstance(failed.exception(), KeyError)
    assert held.exception() is None and ended.empty()
    assert actor.run(lambda refs: refs[0].id, [held]) == held.id != failed.id


@pytest.mark.parametrize("size", [3, 1 << 20])
@pytest.mark.parametrize("wrap", [lambda value: value, sync.put])
def test_a_ref_from_a_future_can_be_sent_before_it_is_done(blocking_cluster, size, wrap):
    actor, future = BlockingProbe(), concurrent.futures.Future()
    ref = asyncluster.as_ref(future)
    actor.value, total = [ref], BlockingProbe().run.ref(np.sum, ref)
    future.set_result(wrap(np.ones(size)))
    assert total.result() == actor.run_on_self(lambda self: self.value[0].result().sum()) == size


def test_a_ref_from_a_future_fails_and_is_cancelled_with_it(blocking_cluster):
    futures = [concurrent.futures.Future() for _ in range(3)]
    raised, followed, cancelled = map(asyncluster.as_ref, futures)
    futures[0].set_exception(KeyError())
    futures[1].set_result(BlockingProbe().fail.ref(OSError()))
    assert isinstance(raised.exception(), KeyError) and isinstance(followed.exception(), OSError)
    assert cancelled.cancel()
    eventually(futures[2].cancelled)
    with pytest.raises(TypeError, match="not int"):
        asyncluster.as_ref(3)


class Wrapped:
    def __init__(self, ref):
        self.ref = ref


async def test_a_registered_type_arrives_as_its_value(cluster, monkeypatch):
    monkeypatch.setitem(ref_makers, Wrapped, None)  # for it to be taken out again
    Ref.register(Wrapped, lambda given: given.ref)
    actor = Probe(Wrapped(asyncluster.put(1)))
    assert await actor.add_one(Wrapped(actor.add_one.ref(1))) == 3 and await actor.value == 1


def test_added_setups_run_before_the_programs_own_and_are_inherited(blocking_cluster):
    def note(entry):
        os.environ["NOTED"] = os.environ.get("NOTED", "") + entry

    read = sync.remote_function(lambda: os.environ.get("NOTED"))
    assert read() is None
    try:
        for name, entry in ("first", "x"), ("second", "b"), ("first", "a"):
            sync.add_setup(name, functools.partial(note, entry))
        sync.connect(setup=functools.partial(note, "c"))
        assert read() == BlockingProbe().run(lambda: read()) == "abc"
    finally:
        sync.add_setup("first", None)
        sync.add_setup("second", None)
    assert read() == "c"


def test_a_process_that_is_kept_idle_makes_way(blocking_cluster):
    warm = sync.remote_function(os.getpid, n_cpu=2, max_idle=600)
    brief = sync.remote_function(os.getpid, n_cpu=2, env={"ANOTHER": "pool"})
    pid, other = warm(), brief()
    eventually(lambda: not is_running(other))
    assert warm() == pid
    # One that a function has leased is never asked back for a shallower one.
    parent = BlockingProbe.options(n_cpu=0)()
    inner = parent.run(lambda: warm.options(n_cpu=4)())
    assert not is_running(pid) and brief() != inner


def test_a_new_cluster_has_what_connect_offers(tmp_path):
    script = """
    from asyncluster import sync
    from asyncluster._worker.hardware import count_cpus

    print(sync.is_connected())
    with sync.connect(cpu_num="all", gpus=[0, 1], resources={"licence": 3}) as client:
        (worker,) = client.status().workers
        print(sync.is_connected(), worker.total_cpus == count_cpus(), worker.total_gpus, worker.resources)
    print(sync.is_connected())
    """
    assert run_script(tmp_path, script) == "False\nTrue True 2.0 {'licence': 3.0}\nFalse\n"
    with pytest.raises(ValueError, match="resources is for a cluster that connect"):
        sync.connect("localhost:1", resources={"licence": 3})
