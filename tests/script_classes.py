"""Seeded sources of a script's classes, and all that can be told of a class, to compare across processes.

A source defines ``SAMPLES``, a list of instances. Each has a method ``probe``, which uses its features.
"""

import dataclasses
import enum
import inspect
import random
import re
import sys
import typing

from asyncluster._serialization.annotations import LAZY

HEAD = """
import abc, collections, dataclasses, enum, functools, typing
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

T = typing.TypeVar("T", bound="Leaf", covariant=True)
P, Ts = typing.ParamSpec("P"), typing.TypeVarTuple("Ts")
Seed = typing.NewType("Seed", int)
Leaves = list["Leaf"]
NAMES = []

class Leaf:
    pass

class Named:
    def __set_name__(self, owner, name):
        self.name = name
    def __get__(self, instance, owner):
        return self if instance is None else self.name

class labelled(property):
    def __init__(self, getter):
        super().__init__(getter)
        self.label = getter.__name__.upper()

class Keyed:
    __slots__ = ()
    keys, count = [], 0
    def __init_subclass__(cls, *, key="none"):
        super().__init_subclass__()
        Keyed.keys.append(key)
        Keyed.count += 1
        NAMES.append(cls.__name__)
        cls.key = key

class Strict:
    __slots__ = ()
    def __init_subclass__(cls, *, unit, **rest):
        super().__init_subclass__(**rest)
        cls.unit = unit

class Meta(abc.ABCMeta):
    made = {}
    def __new__(meta, name, bases, namespace, *, flavour, **rest):
        cls = super().__new__(meta, name, bases, {**namespace, "flavour": flavour}, **rest)
        cls.public = [each for each in namespace if not each.startswith("_")]
        Meta.made[name] = cls
        return cls
    def __len__(cls):
        return len(cls.public)

class Sealed(type):
    def __setattr__(cls, name, value):
        raise AttributeError("sealed")
"""
ANNOTATIONS = [
    "int", "Path", "Seed", "T", "Leaves", "list[Leaf]", "Leaf | None", "'Fraction'", "typing.Optional['{}']",
    "dict[str, '{}']", "typing.Literal['a', 1]", "typing.Annotated[float, 'metres']", "Callable[P, T]",
    "tuple[*Ts]", "typing.Callable[[Seed], 'Leaf']", "typing.Final[int]", "typing.Any", "typing.Self",
]  # fmt: skip
MEMBERS = [
    ("limit = 3", "self.limit"),
    ("table = {'a': [1]}", "self.table"),
    ("field = Named()", "self.field"),
    ("@property\ndef doubled(self):\n    'Twice.'\n    return 2", "self.doubled"),
    ("@labelled\ndef speed(self):\n    return 4", "(self.speed, type(self).speed.label)"),
    ("@classmethod\ndef own(cls, /, a=(), *, b=Leaf):\n    return cls is __class__", "self.own()"),
    ("@staticmethod\ndef still(a: 'Path' = 1) -> 'list[Seed]':\n    return a", "self.still()"),
    ("@staticmethod\n@functools.cache\ndef cached(a):\n    return a", "self.cached(5)"),
    ("def add(self, a):\n    return a\nsix = functools.partialmethod(add, 6)", "self.six()"),
    ("async def wait(self, *a: P.args, **k: P.kwargs):\n    yield", "self.wait.__name__"),
    ("def __secret(self):\n    return super().__class__", "self.__secret()"),
    ("class Inner:\n    depth = 2", "self.Inner.__qualname__"),
]
ENUMS = [
    ("enum.Enum", "A = 1\nALIAS = 1\nB = [2]", "A"),
    ("enum.IntEnum", "A = enum.auto()\nB = enum.auto()", "B"),
    ("enum.StrEnum", "A = enum.auto()\nB = 'b!'", "B"),
    ("enum.Flag", "NONE = 0\nB = 2\nA = 1\nBOTH = 3\nC = 8", "A | {0}.C"),
    ("enum.IntFlag", "LEGS = 6\nARMS = 24", "LEGS | 64"),
    ("enum.Flag, boundary=enum.KEEP", "A = 1\nB = 2", "A.__invert__()"),
    ("float, enum.Enum", "A = 0.5", "A"),
    ("enum.Enum", "name = 1\nvalue = 2", "value"),
    ("enum.Enum", "A = 1, 2\ndef __init__(self, x, y):\n    self.sum = x + y", "A"),
    (
        "bytes, enum.Enum",
        "def __new__(cls, value, label):\n    self = bytes.__new__(cls, [value])\n"
        "    self._value_, self.label = label.encode(), label\n    return self\nA = 1, 'a'",
        "A",
    ),
]


def _class(rng, name, bases, body, probes, decorator="", *, has_members=True):
    chosen = rng.sample(MEMBERS, rng.randint(0, 4)) if has_members else []
    probes = [*probes, *(probe for _, probe in chosen), f"type({name}_SAMPLE) is type(self)"]
    lines = [*body, *(source for source, _ in chosen), f"def probe(self):\n    return {', '.join(probes)}"]
    indented = "\n".join(lines).replace("\n", "\n    ")
    return f"{decorator}\nclass {name}{bases}:\n    'Of kind {name}.'\n    {indented}\n"


def _annotation(rng, name):
    return rng.choice(ANNOTATIONS).format(name)


def _bases(rng, *, has_metaclass):
    bases, keywords = [], []
    for base, keyword in rng.sample([("Keyed", "key='k'"), ("Strict", "unit='m'")], rng.randint(0, 2)):
        bases, keywords = [*bases, base], [*keywords, keyword]
    if "Keyed" in bases:
        bases.sort(reverse=True)
    bases += rng.choice([[], ["typing.Generic[T]"], ["typing.Generic[P]"], ["Leaf"]])
    if has_metaclass:
        keywords += rng.choice([[], ["metaclass=Meta", "flavour=1"], ["metaclass=abc.ABCMeta"]])
    probes = ["self.key", "Keyed.keys", "Keyed.count", "NAMES"] * ("Keyed" in bases)
    probes += ["self.unit"] * ("Strict" in bases) + ["len(type(self))", "[*Meta.made]"] * (
        "flavour=1" in keywords
    )
    return f"({', '.join(bases + keywords)})", probes


def _plain(rng, name):
    bases, probes = _bases(rng, has_metaclass=True)
    slots = rng.choice(["", "('x', '__y')", "{'x': 'The x.', '__y': ''}", "['x', '__y']"])
    body = [f"__slots__ = {slots}"] * bool(slots)
    body += [f"x: {_annotation(rng, name)}", "def __init__(self):\n    self.x, self.__y = 1, 2"]
    return _class(rng, name, bases, body, [*probes, "self.x", "self.__y"]), f"{name}()"


def _dataclass(rng, name):
    options = {each: rng.random() < 0.5 for each in ("slots", "frozen", "order", "kw_only")}
    bases, probes = ("", []) if options["slots"] else _bases(rng, has_metaclass=True)
    body = [
        f"a: {_annotation(rng, name)}",
        "shared: typing.ClassVar[int] = 7",
        "given: dataclasses.InitVar[int] = 0",
        "_: dataclasses.KW_ONLY",
        f"b: {_annotation(rng, name)} = dataclasses.field(default_factory=tuple, metadata={{'unit': 's'}})",
    ]
    probes += ["dataclasses.asdict(self)", "dataclasses.replace(self, a=2) == self", "type(self)(a=3)"]
    if options["frozen"]:
        probes.append(f"self in {name}_SET")
    source = _class(rng, name, bases, body, probes, f"@dataclasses.dataclass(**{options})")
    if options["slots"]:  # before Python 3.14, `__class__` is then the class that the decorator was given
        source = source.replace("super().__class__", "1").replace("cls is __class__", "2")
    return source + f"{name}_SET = {{{name}(a=1)}}\n" * options["frozen"], f"{name}(a=1)"


def _enum(rng, name):
    bases, members, sample = rng.choice(ENUMS)
    body = [members, "@enum.property\ndef shout(self):\n    return repr(self).upper()"]
    probes = ["self.shout", "type(self)(self._value_) is self", f"self in {name}_SET", "format(self)"]
    source, sample = _class(rng, name, f"({bases})", body, probes, has_members=False), sample.format(name)
    return f"{source}{name}_SET = {{{name}.{sample}}}\n", f"{name}.{sample}"


def _named_tuple(rng, name):
    body = [f"a: {rng.choice(ANNOTATIONS[:-3]).format(name)}", "b: int = 2"]
    probes = ["self._asdict()", "self._replace(b=3)", "self._field_defaults"]
    return _class(rng, name, "(typing.NamedTuple)", body, probes, has_members=False), f"{name}(1)"


def _structural(rng, name):
    source = f"""
class {name}Row(typing.TypedDict, typing.Generic[T], total={rng.random() < 0.5}):
    a: typing.Required[{rng.choice(ANNOTATIONS[:-3]).format(name)}]
    b: T

@typing.runtime_checkable
class {name}Like(typing.Protocol[T]):
    def probe(self) -> T: ...

class {name}Base(abc.ABC):
    @abc.abstractmethod
    def act(self): ...

{name}Base.register(Leaf)
"""
    body = [f"row, like, base = {name}Row, {name}Like, {name}Base"]
    probes = ["isinstance(self, self.like)", "isinstance(1, self.like)", "issubclass(Leaf, self.base)"]
    return source + _class(rng, name, "(metaclass=Sealed)", body, [*probes, "self.row(a=1)"]), f"{name}()"


def _with_type_parameters(rng, name):
    source = f"type {name}Tree = int | list[{name}Tree]\ntype {name}Pair[K: int] = tuple[K, K]\n"
    body = [f"tree: {name}Tree", f"pair: {name}Pair[int]", "def first[V: (int, str)](self, v: V) -> V: ..."]
    probes = [f"{name}Tree.__value__", f"{name}Pair.__type_params__", "self.first.__type_params__"]
    return source + _class(rng, name, f"[K: {name}, *Rest, **Q]", body, probes), f"{name}()"


def make_source(seed):
    rng = random.Random(seed)
    kinds = [_plain, _plain, _dataclass, _dataclass, _enum, _enum, _named_tuple, _structural]
    kinds += [_with_type_parameters] * (sys.version_info >= (3, 12))
    source, names = "from __future__ import annotations\n" * (seed % 2) + HEAD, []
    for index, kind in enumerate(rng.sample(kinds, len(kinds))):
        names.append(name := f"C{seed}_{index}")
        definition, sample = kind(rng, name)
        source += f"{definition}{name}_SAMPLE = {sample}\n"
    return source + f"SAMPLES = [{', '.join(f'{name}_SAMPLE' for name in names)}]\n"


def _attempt(function, *args, **options):
    try:
        return function(*args, **options)
    except (TypeError, NameError, ValueError) as error:
        return type(error)


def _describe_class(cls, has_hints):
    def hints(definition):
        return has_hints and _attempt(typing.get_type_hints, definition, include_extras=True)

    members = {name: each for name, each in vars(cls).items() if not name.startswith("_")}
    facts = {
        "names": (cls.__module__, cls.__qualname__, cls.__doc__, type(cls), cls.__mro__),
        "order": [name for name, each in members.items() if not inspect.ismemberdescriptor(each)],
        "members": [(name, type(members[name]), members[name].__doc__) for name in sorted(members)],
        "special": sorted(set(dir(cls)) - {"__slotnames__", "__annotations__", *LAZY}),
        "layout": (cls.__basicsize__, cls.__dictoffset__, cls.__weakrefoffset__, inspect.isabstract(cls)),
        "signature": _attempt(inspect.signature, cls),
        "hints": (inspect.get_annotations(cls), hints(cls)),
        "generic": [
            getattr(cls, f"__{each}__", None) for each in ("orig_bases", "parameters", "type_params")
        ],
        "keys": sorted(getattr(cls, "__required_keys__", ())),
    }
    for name, function in inspect.getmembers(cls, inspect.isfunction):
        if name not in LAZY and name != "__annotate__":
            facts[name] = inspect.signature(function), hints(function), inspect.isasyncgenfunction(function)
    if dataclasses.is_dataclass(cls):
        fields = [(each, each.default is dataclasses.MISSING) for each in dataclasses.fields(cls)]
        facts["dataclass"] = fields, cls.__dataclass_params__
    if isinstance(cls, enum.EnumType):
        facts["enum"] = list(cls), [(key, each, each._value_) for key, each in cls.__members__.items()]
    for name, each in members.items():
        if isinstance(each, type):
            facts |= {f"{name}.{key}": fact for key, fact in _describe_class(each, has_hints).items()}
    return facts


def describe(sample, *, has_hints=True):
    facts = _describe_class(type(sample), has_hints)
    facts["instance"] = sample, sample.probe(), hasattr(sample, "__dict__")
    return {key: re.sub(" at 0x[0-9a-f]+", "", repr(fact)) for key, fact in facts.items()}
