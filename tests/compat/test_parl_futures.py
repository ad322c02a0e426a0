import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from legacy import Eager, running
from support import eventually

from asyncluster.compat import parl
from asyncluster.compat.parl import exceptions


def test_a_future_is_empty_then_gives_its_result_once(tmp_path):
    with running(1):
        actor = Eager(gate=tmp_path / "built")  # it has returned, although the constructor cannot have
        (tmp_path / "built").touch()
        future = actor.wait_for(tmp_path / "gate")
        assert isinstance(future, parl.FutureObject) and future.empty()
        for read in (future.get_nowait, lambda: future.get(block=False), lambda: future.get(timeout=0.01)):
            with pytest.raises(exceptions.FutureObjectEmpty):
                read()
        (tmp_path / "gate").touch()
        eventually(lambda: not future.empty())
        assert future.get_nowait() == "opened"
        assert future.empty()
        for read in (future.get, future.get_nowait):
            with pytest.raises(exceptions.FutureGetRepeatedlyError):
                read()


def test_each_access_waits_for_the_constructor_and_the_previous_call(tmp_path):
    with running(1), ThreadPoolExecutor(1) as pool:
        actor = Eager(3, gate=tmp_path / "built")
        for gate in ("built", "gate"):
            access = pool.submit(lambda: actor.add_one)
            with pytest.raises(TimeoutError):
                access.result(0.05)
            (tmp_path / gate).touch()
            assert access.result()(1).get() == 2
            actor.wait_for(tmp_path / "gate")
        assert actor.value == "done"


def test_attributes_give_values_and_shadow_methods():
    with running(1):
        actor = Eager(3)
        assert (actor.value, actor._hidden) == (3, [1])
        actor.fresh = (1, 2)
        assert actor.fresh == (1, 2)
        actor.run(setattr, "add_one", 11)
        assert actor.add_one == 11
        futures = [actor.echo(n) for n in range(5)]
        assert [future.get() for future in reversed(futures)] == [((n,), {}) for n in reversed(range(5))]


def test_a_failed_call_frees_the_cpu_unread_and_fails_every_later_access():
    with running(1):
        actor = Eager()
        future = actor.divide()
        assert Eager().add_one(1).get() == 2
        for access in (future.get, future.get, lambda: actor.value, lambda: actor.add_one):
            with pytest.raises(exceptions.FutureFunctionError, match="ZeroDivisionError") as failed:
                access()
            assert isinstance(failed.value.__cause__, exceptions.RemoteError)
        with pytest.raises(exceptions.FutureFunctionError):
            actor.value = 1
        actor.destroy()


def test_a_failed_constructor_fails_every_access():
    @parl.remote_class(wait=False)
    class Reserving:
        def __init__(self):
            self._xparl_state = 1

    with running(1) as master:
        with pytest.raises(AssertionError, match="_xparl_x"):
            Eager(_xparl_x=1)
        failures = {"no such level": Eager(fail=True), "lock": Eager(threading.Lock()), "_xparl": Reserving()}
        for text, actor in failures.items():
            for name in ("value", "add_one"):
                with pytest.raises(exceptions.FutureFunctionError, match=text):
                    getattr(actor, name)
            actor.destroy()
        assert master.cpu_num == 1


def test_an_unpicklable_argument_and_a_missing_method_fail_their_futures():
    with running(1):
        for text, future in ("lock", Eager().echo(threading.Lock())), ("missing", Eager().missing()):
            with pytest.raises(exceptions.FutureFunctionError, match=text):
                future.get()


def test_destroy_ends_the_actor_after_its_last_call(tmp_path):
    with running(1) as master:
        actor = Eager()
        future = actor.wait_for(tmp_path / "gate")
        actor.destroy()
        actor.destroy()
        assert master.cpu_num == 0
        (tmp_path / "gate").touch()
        eventually(lambda: master.cpu_num == 1)
        assert future.get() == "opened"
        with pytest.raises(exceptions.FutureFunctionError, match="destroy"):
            actor.add_one(1)
