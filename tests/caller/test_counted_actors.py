"""Actors that end with their last handle, or by their own wish."""

import gc
import os
import signal

import pytest
from actors import FutureProbe, Probe
from support import eventually, is_running, master_process, soon, worker_process

import asyncluster
from asyncluster import sync

Counted = Probe.options(counted=True, n_cpu=0)


async def test_a_counted_actor_lasts_while_any_process_has_its_handle(cluster):
    actor, holder = Counted(), Probe()
    pid = await actor.pid()
    await asyncluster.set_attr(holder, "value", actor)
    del actor
    bystander = await Counted().pid()
    await soon(lambda: not is_running(bystander))  # so the master has heard of all that was dropped
    assert await (await holder.value).add_one(1) == 2
    await asyncluster.set_attr(holder, "value", None)
    await soon(lambda: not is_running(pid))


async def test_a_value_that_has_the_handle_keeps_the_actor(cluster):
    actor = Counted.options(name="kept")()
    pid, ref = await actor.pid(), asyncluster.put([actor, bytes(1 << 20)])
    del actor
    assert await (await ref)[0].add_one(1) == 2
    del ref
    await soon(lambda: not is_running(pid))


async def test_its_handle_to_itself_does_not_keep_an_actor(cluster):
    actor = Counted()
    await actor.run_on_self(lambda self: setattr(self, "value", asyncluster.this_actor()))
    assert await actor.value == actor
    pid = await actor.pid()
    del actor
    await soon(lambda: not is_running(pid))


@pytest.mark.system
def test_the_count_survives_a_new_master():
    with master_process() as first, worker_process(first.address), sync.connect(first.address):
        actor, holder = FutureProbe.options(counted=True, n_cpu=0)(), FutureProbe()
        pid, holder.value = actor.pid().result(), actor
        first.send_signal(signal.SIGKILL)
        first.wait()
        with master_process(port=first.address.rpartition(":")[2]):
            eventually(lambda: sync.info(holder.value).state == "alive")
            del actor
            bystander = FutureProbe.options(counted=True, n_cpu=0, name="bystander")().pid().result()
            eventually(lambda: not is_running(bystander))
            assert holder.value.add_one(1).result() == 2
            holder.value = None
            eventually(lambda: not is_running(pid))


async def test_what_cannot_be_counted(cluster):
    with pytest.raises(ValueError, match="choose one"):
        Counted.options(detached=True)()
    with pytest.raises(ValueError, match="cannot be counted"):
        await asyncluster.gang(Counted, 2)


async def test_stop_here_is_graceful_and_final(cluster, tmp_path):
    @asyncluster.remote_class(max_restarts=-1)
    class Leaving:
        def leave(self):
            asyncluster.stop_here()

        def __enter__(self):
            return self

        def __exit__(self, *exc_info):
            (tmp_path / "left").touch()

    actor = Leaving()
    with pytest.raises(asyncluster.ActorDiedError, match="has stopped itself"):
        await actor.leave()
    assert (tmp_path / "left").exists() and (await asyncluster.info(actor)).state == "dead"


@pytest.mark.parametrize("function", [asyncluster.this_actor, asyncluster.stop_here])
async def test_only_an_actor_is_one(cluster, function):
    with pytest.raises(RuntimeError, match="no actor's process"):
        function()
    with pytest.raises(RuntimeError, match="no actor's process"):
        await asyncluster.remote_function(lambda: function())()


def test_a_failed_blocking_lookup_keeps_no_variable_of_its_caller(blocking_cluster):
    def look_up_beside(actor):
        try:
            sync.get_actor("nobody")
        except LookupError:
            return actor.run(os.getpid).result()

    gc.disable()
    try:
        pid = look_up_beside(FutureProbe())
        eventually(lambda: not is_running(pid))
    finally:
        gc.enable()
