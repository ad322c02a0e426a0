import threading
import time

import pytest
from legacy import Actor, Eager, Plain, running
from support import eventually

from asyncluster.compat import parl
from asyncluster.compat.parl import exceptions


def test_max_memory_ends_an_actor_that_grows_between_calls(tmp_path):
    def grow_later(self):
        threading.Thread(target=lambda: (self.wait_for(tmp_path / "go"), self.grow(40))).start()

    with running(1) as master:
        actor = parl.remote_class(max_memory=20)(Plain)()
        actor.run(grow_later)
        (tmp_path / "go").touch()
        eventually(lambda: master.cpu_num == 1)
        with pytest.raises(exceptions.RemoteError, match="max_memory of 20 MiB"):
            actor.add_one(1)


def test_the_call_that_passes_max_memory_still_gives_its_result():
    with running(1) as master:
        actor = parl.remote_class(max_memory=20, wait=False)(Plain)()
        future = actor.grow(40)
        eventually(lambda: master.cpu_num == 1)
        assert len(future.get()) == 40 << 20
        with pytest.raises(exceptions.FutureFunctionError, match="max_memory"):
            actor.add_one(1)


def test_an_actor_that_finds_no_room_is_a_resource_error():
    impatient = parl.remote_class(Plain)
    assert impatient._xparl_wrapper._asyncluster_options.placement_timeout == 300
    vars(impatient)["_xparl_wrapper"] = impatient._xparl_wrapper.options(placement_timeout=0.01)
    with running(0), pytest.raises(exceptions.ResourceError, match="found no worker") as failed:
        impatient()
    assert failed.value.error_info == str(failed.value)


def test_dropping_the_handle_frees_the_cpu_although_the_actor_has_threads():
    with running(1) as master:
        actor = Actor()
        actor.run(lambda _: threading.Thread(target=time.sleep, args=[600]).start())
        assert master.cpu_num == 0
        del actor
        eventually(lambda: master.cpu_num == 1, seconds=8)


def test_a_failure_that_nobody_reads_is_logged(logged_errors):
    with running(1):
        Eager().divide()
        eventually(lambda: logged_errors)
    assert "ZeroDivisionError" in logged_errors.pop()


def test_a_kept_future_does_not_keep_a_dropped_actor():
    with running(1) as master:
        future = Eager().add_one(1)
        eventually(lambda: master.cpu_num == 1)
        assert future.get() == 2
