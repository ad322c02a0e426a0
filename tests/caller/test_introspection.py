"""What handles show of their class, and what annotations do at run time. For the checkers, see system/."""

import dataclasses
import functools
import gc
import inspect
import pydoc
import weakref
from typing import Generic, TypeVar

import pytest
from kernels import notebook_kernel

import asyncluster
from asyncluster import ActorHandle, Call, Group, Ref, remote_class, remote_function, sync
from asyncluster._caller import handles
from asyncluster._caller.option_types import ClassKeywords, FunctionKeywords, MapKeywords
from asyncluster._caller.options import FunctionOptions, Options


class Base:
    def add(self, amount):
        """Add to the count."""


@remote_class(n_cpu=0)
class Counter(Base, asyncluster.Actor):
    """Counts things."""

    unit = "things"

    @asyncluster.method
    def add(self, amount: int, *, times=1) -> int:
        return amount * times

    add_one = functools.partialmethod(add, 1)

    @staticmethod
    def parse(text): ...

    @classmethod
    def create(cls, start): ...

    @property
    def total(self):
        raise AssertionError("looking at a handle reads nothing")

    def __call__(self, step): ...


ADD = "(amount: int, *, times=1) -> int"


def help_for(thing):
    return pydoc.render_doc(thing, renderer=pydoc.plaintext)


async def test_handles_and_groups_show_the_class_in_every_face(cluster):
    actor = await Counter()
    for target in actor, sync.wrap(actor), sync.wrap(actor, wait=False), Group([actor]):
        for method in target.add, target.add.options(timeout=1):
            assert str(inspect.signature(method)) == ADD
            assert inspect.getdoc(method).endswith("Add to the count.")
            assert f"add{ADD}" in help_for(method) and "Add to the count." in help_for(method)
        others = target.add_one, target.parse, target.create, target
        signatures = [str(inspect.signature(each)) for each in others]
        assert signatures == ["(*, times=1) -> int", "(text)", "(start)", "(step)"]
        assert all(text in help_for(target) for text in ("Counts things.", f"add{ADD}", "Add to the count."))
        public = [name for name in dir(target) if not name.startswith("_")]
        assert public == ["add", "add_one", "create", "parse", "total", "unit"]


def test_our_own_classes_keep_their_documentation():
    assert "A sequence of handles" in help_for(Group) and "A sequence of handles" in help_for(Group([]))
    assert list(inspect.signature(Group).parameters) == ["handles"]
    assert "Stands for an actor" in help_for(ActorHandle) and "A method of one" in help_for(handles.Method)
    assert str(inspect.signature(Group([]).anything)) == "(*args, **kwargs)"


async def test_a_redefined_class_leaves_older_handles_their_signatures_and_can_be_freed(cluster):
    def define(method):
        return remote_class(type("Cell", (), {"run": method}), n_cpu=0)

    old, new = await define(lambda self, a: None)(), await define(lambda self, b: None)()
    gc.collect()
    assert [str(inspect.signature(each.run)) for each in (old, new)] == ["(a)", "(b)"]
    unsent = type("Cell", (), {})
    handles._make_handle(handles.link_of(old), "async", asyncluster.original(remote_class(unsent)))
    unsent = weakref.ref(unsent)
    gc.collect()
    assert unsent() is None


async def test_a_handle_from_elsewhere_shows_the_class_if_this_process_has_decorated_it(cluster):
    @remote_class(n_cpu=0)
    class Maker:
        def make(self):
            return Counter(), remote_class(type("Counter", (), {"other": lambda self, x: None}), n_cpu=0)()

    later = remote_class(type("Counter", (), {"add": lambda self, wrong: None}))
    known, namesake = await (maker := Maker()).make()
    assert str(inspect.signature(known.add)) == ADD != str(inspect.signature(later.add))
    assert "other(*args, **kwargs)" in help_for(namesake) and "add" not in dir(namesake)
    await asyncluster.stop(maker)


@pytest.mark.system
async def test_a_notebook_shows_signatures_and_completes_names(tmp_path):
    source = '''
import asyncluster

@asyncluster.remote_class
class Counter:
    def add(self, amount: int) -> int:
        """Add to the count."""

await asyncluster.connect()
actor = await Counter()
group = asyncluster.Group([actor])
'''
    async with notebook_kernel(tmp_path) as (_, kernel):
        assert (await kernel.execute(source, reply=True))["content"]["status"] == "ok"
        for name in "actor", "group":
            for code in name, f"{name}.add":
                shown = (await kernel.inspect(code, reply=True))["content"]["data"]["text/plain"]
                assert "amount" in shown and "Add to the count." in shown
            matches = (await kernel.complete(f"{name}.ad", reply=True))["content"]["matches"]
            assert [match.rpartition(".")[2] for match in matches] == ["add"]
        await kernel.execute("await asyncluster.disconnect()", reply=True)


async def test_the_types_can_be_subscripted_in_annotations_that_travel(cluster):
    @remote_function
    async def use(actor: ActorHandle[Counter], refs: list[Ref[int]], rest: Group[Counter] | Call[int] | None):
        return await actor.add(refs[0])

    assert await use(Counter(), [asyncluster.put(2)], None) == 2


def test_the_markers_change_nothing_and_can_be_stored(tmp_path):
    class Marked(asyncluster.Actor, sync.Actor): ...

    assert asyncluster.method(help_for) is sync.method(help_for) is help_for
    assert not [name for name in dir(Marked) if not name.startswith("_")]
    with sync.SHA1Store(tmp_path) as store:
        assert isinstance(store.get(store.add(Marked(), allow_pickle=True), allow_pickle=True), sync.Actor)
    with pytest.raises(TypeError, match="directly above a def"):
        asyncluster.method(property(abs))


def test_the_checkers_know_every_option():
    """A new option goes into _caller/option_types.py too."""
    for keywords, options in (ClassKeywords, Options), (FunctionKeywords, FunctionOptions):
        assert keywords.__optional_keys__ == {field.name for field in dataclasses.fields(options)}
    of_map = inspect.signature(type(Group([]).method).map).parameters.keys() - {"self", "iterables"}
    assert MapKeywords.__optional_keys__ | {"return_exceptions"} == of_map


async def test_a_generic_class_takes_its_parameters(cluster):
    T = TypeVar("T")

    @remote_class(n_cpu=0)
    class Box(Generic[T]):
        def __init__(self, value: T):
            self.value = value

    @remote_class(n_cpu=0)
    class Label(Box[str]):
        async def read(self, other: ActorHandle[Box[int]]):
            return f"{self.value} {await other.value}"

    assert await Label("size").read(Box[int](3)) == "size 3"
    with pytest.raises(TypeError, match="not subscriptable"):
        Counter[int]
    with pytest.raises(TypeError, match="not iterable"):
        iter(Box)
