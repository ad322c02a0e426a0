import os
import pickle
import signal
import threading

import numpy
import pytest
from legacy import Actor, Outer, Plain, Unbuildable, running
from support import is_running

from asyncluster.compat import parl
from asyncluster.compat.parl import exceptions


def test_the_names_are_flat():
    assert all(getattr(parl, name) for name in parl.__all__)
    for name in ("RemoteAttributeError", "RemoteSerializeError", "RemoteDeserializeError"):
        error = pickle.loads(pickle.dumps(getattr(parl.exceptions, name)("step", "a traceback")))
        assert isinstance(error, exceptions.RemoteError)
        assert "a traceback" in error.error_info == str(error)


def test_the_decorator_is_bare_or_called_and_ignores_stray_positionals():
    for decorator in (parl.remote_class, parl.remote_class(), parl.remote_class(10), parl.remote_class(1, 2)):
        assert decorator(Plain)._original is Plain
    assert Actor._original(3).value == 3


def test_mistakes_in_declaring_are_assertion_errors():
    with pytest.raises(AssertionError, match="'n_cpu' is not an option"):
        parl.remote_class(n_cpu=2)
    for decorator in (parl.remote_class, parl.remote_class(wait=False)):
        with pytest.raises(AssertionError, match="decorates classes"):
            decorator(lambda: None)
        with pytest.raises(AssertionError, match=r"parl\.connect"):
            decorator(Plain)()
    with pytest.raises(AssertionError, match=r"parl\.connect"):
        parl.get_global_client()


def test_calls_block_and_carry_values():
    with running(1):
        actor = Actor()
        assert isinstance(actor, Actor) and not isinstance(actor, Outer)
        assert actor.add_one(1) == 2
        assert actor.echo((1,), name="n", self=None, method=2) == (
            ((1,),),
            {"name": "n", "self": None, "method": 2},
        )
        assert actor.run(lambda _: (1, 2, 3)) == (1, 2, 3)
        assert (actor.add_one(numpy.arange(100_000)) == numpy.arange(1, 100_001)).all()
        assert pickle.loads(pickle.dumps(actor)).pid() == actor.pid() != os.getpid()


def test_decorated_classes_are_plain_inside_an_actor():
    @parl.remote_class
    class Inner:
        pass

    @parl.remote_class
    class Local(Outer._original):
        def by_value(self):
            return type(Inner()) is Inner and type(self) is Local

    with running(1):
        actor = Local()
        assert actor.inner() == ("True", True, True)
        assert actor.by_value()
    assert "XPARL" not in os.environ


def test_attributes_are_read_by_value_assigned_remotely_and_shadow_methods():
    with running(1):
        actor = Actor(4, divide="shadowed from the start")
        assert (actor.value, actor._hidden, actor.doubled, actor.kind) == (4, [1], 8, "plain")
        assert actor.divide == "shadowed from the start"
        actor._hidden.append(2)
        assert actor._hidden == [1]
        actor.fresh = actor._fresh = 7
        assert actor.run(lambda self: (self.fresh, self._fresh)) == (7, 7)
        actor.run(setattr, "add_one", 11)
        assert actor.add_one == 11
        actor.run(delattr, "add_one")
        assert actor.add_one(1) == 2
        actor.pid = abs
        assert actor.pid is abs


def test_only_names_that_start_with_xparl_are_reserved():
    names = [
        "destroy",
        "options",
        "_original",
        "wait",
        "_asyncluster_link",
        "_repr_x",
        "getdoc",
        "cls",
        "args",
    ]

    @parl.remote_class
    class Reserving:
        def __init__(self):
            self._xparl_state = 1

    @parl.remote_class
    class Delegating:
        def __init__(self):
            self.inner = []

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def __len__(self):
            return len(self.inner)

        def __enter__(self):
            raise AssertionError("xparl does not enter it")

        __exit__ = __enter__

    with running(2) as master:
        with pytest.raises(AssertionError, match="_xparl_x"):
            Actor(_xparl_x=1)
        with pytest.raises(AssertionError, match="_xparl_state"):
            Reserving()
        assert master.cpu_num == 2
        actor = Actor(**dict.fromkeys(names, 1))
        with pytest.raises(AssertionError, match="_xparl_y"):
            actor._xparl_y = 1
        for name in names:
            setattr(actor, name, getattr(actor, name) + 1)
        assert actor.run(lambda self: {getattr(self, name) for name in names}) == {2}
        delegating = Delegating()
        delegating.append(1)
        assert delegating.__len__() == 1


def test_on_one_cpu_a_failure_frees_the_cpu_at_once():
    with running(1) as master:
        with pytest.raises(exceptions.RemoteError) as failed:
            Actor(fail=True)
        assert 'raise ValueError("no such level")' in failed.value.error_info
        assert master.cpu_num == 1
        actor = Actor()
        pid = actor.pid()
        with pytest.raises(exceptions.RemoteError) as failed:
            actor.divide()
        assert type(failed.value) is exceptions.RemoteError
        assert "return 1 / 0" in failed.value.error_info and "ZeroDivisionError" in failed.value.error_info
        assert master.cpu_num == 1 and not is_running(pid)
        assert Actor().add_one(1) == 2
        with pytest.raises(exceptions.RemoteError, match="failed in `divide`"):
            actor.add_one(1)
        with pytest.raises(exceptions.RemoteError, match="failed in `divide`"):
            assert actor.value


def test_each_kind_of_failure_has_its_exception_and_ends_the_actor():
    cases = [
        (exceptions.RemoteAttributeError, "missing", lambda actor: actor.missing()),
        (exceptions.RemoteAttributeError, "doubled", lambda actor: setattr(actor, "doubled", 1)),
        (exceptions.RemoteSerializeError, "lock", lambda actor: actor.run(lambda _: threading.Lock())),
        (exceptions.RemoteSerializeError, "generator", lambda actor: actor.run(lambda _: (n for n in [1]))),
        (exceptions.RemoteDeserializeError, "not a number", lambda actor: actor.echo(Unbuildable())),
        (exceptions.RemoteDeserializeError, "not a number", lambda actor: actor.run(lambda _: Unbuildable())),
        (exceptions.RemoteError, "code 3", lambda actor: actor.run(lambda _: os._exit(3))),
        (
            exceptions.RemoteError,
            "KeyboardInterrupt",
            lambda actor: actor.run(lambda _: signal.default_int_handler(2, None)),
        ),
    ]
    with running(1) as master:
        for kind, text, act in cases:
            actor = Actor()
            with pytest.raises(kind, match=text) as failed:
                act(actor)
            assert type(failed.value) is kind
            assert master.cpu_num == 1


def test_an_unpicklable_argument_raises_and_leaves_the_actor_usable():
    with running(1):
        with pytest.raises(exceptions.RemoteSerializeError, match="lock"):
            Actor(threading.Lock())
        actor = Actor()
        with pytest.raises(exceptions.RemoteSerializeError, match="lock"):
            actor.echo(threading.Lock())
        assert actor.add_one(1) == 2


def test_max_memory_counts_above_the_idle_job_and_the_call_that_goes_over_returns():
    limited = parl.remote_class(max_memory=20)(Plain)  # less than an idle job has
    with running(1) as master:
        actor = limited()
        assert actor.add_one(1) == 2
        assert len(actor.grow(40)) == 40 << 20
        assert master.cpu_num == 1
        with pytest.raises(exceptions.RemoteError, match="max_memory of 20 MiB"):
            actor.add_one(1)


def test_gpu_actors_hold_devices_and_no_cpu():
    with running(0, gpu="0,1,2", master_options={"device": "gpu"}) as master:
        assert (master.cpu_num, master.gpu_num) == (0, 3)
        pair, single = (parl.remote_class(n_gpu=n)(Plain)() for n in (2, 1))
        seen = [each.run(lambda _: os.environ["CUDA_VISIBLE_DEVICES"]).split(",") for each in (pair, single)]
        assert list(map(len, seen)) == [2, 1] and sorted(seen[0] + seen[1]) == ["0", "1", "2"]
        assert master.gpu_num == 0
