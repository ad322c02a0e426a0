"""The public surface as lines of text. `python tests/released/surface.py` prints today's."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import click

import asyncluster
from asyncluster._caller.futures import CallFuture
from asyncluster._caller.handles import Method
from asyncluster._caller.mapping import Results
from asyncluster._caller.options import Options
from asyncluster._caller.streams import Stream
from asyncluster.cli import main
from asyncluster.store.records import ObjectInfo, Usage

MODULES = [
    "asyncluster",
    "asyncluster.compat",
    "asyncluster.compat.joblib",
    "asyncluster.compat.parl",
    "asyncluster.compat.parl.exceptions",
    "asyncluster.compat.ray",
    "asyncluster.compat.ray.actor",
    "asyncluster.compat.ray.exceptions",
    "asyncluster.compat.ray.runtime_context",
    "asyncluster.compat.ray.runtime_env",
    "asyncluster.compat.ray.util",
    "asyncluster.compat.ray.util.placement_group",
    "asyncluster.compat.ray.util.queue",
    "asyncluster.compat.ray.util.scheduling_strategies",
    "asyncluster.compat.wgit",
    "asyncluster.paramserver",
    "asyncluster.store",
    "asyncluster.sync",
    "asyncluster.sync.paramserver",
]
# Classes that programs get from public functions without naming them.
RETURNED = {
    "<decorated class>": type(asyncluster.remote_class(dict)),
    "<decorated function>": type(asyncluster.remote_function(abs)),
    "<future>": CallFuture,
    "<group method>": type(asyncluster.Group([]).method),
    "<map>": Results,
    "<method>": Method,
    "<object info>": ObjectInfo,
    "<stream>": Stream,
    "<usage>": Usage,
}
PROTOCOLS = re.compile(r"__(init|call|a?enter|a?exit|await|a?iter|a?next|len|getitem|[gs]etattr)__")


def parameters(name, function):
    yield f"{name}()"
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if each.kind is each.KEYWORD_ONLY else f"{each.kind.description} {position}"
        default = "" if each.default is each.empty else f" = {each.default!r}"
        is_named = each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD)
        if each.name != "self":
            yield f"{name}() {place}{f' {each.name}' if is_named else ''}{default}"


def members(name, cls, *, is_constructed=True):
    own = [base for base in cls.__mro__ if base.__module__.startswith("asyncluster")]
    for base in cls.__mro__[1:]:
        if base.__name__ in asyncluster.__all__ or base.__name__ in ("Exception", "Future", "ValueError"):
            yield f"{name} is a {base.__name__}"
    for key in {key for base in own for key in (*vars(base), *inspect.get_annotations(base))}:
        member = inspect.getattr_static(cls, key, None)
        if PROTOCOLS.fullmatch(key) and key != "__init__":
            yield f"{name}.{key}"
        elif not key.startswith("_") or (key == "__init__" and is_constructed):
            is_method = inspect.isfunction(member)
            yield from parameters(f"{name}.{key}", member) if is_method else [f"{name}.{key}"]


def names():
    for module in map(importlib.import_module, MODULES):
        for key in module.__all__:
            name = f"{module.__name__}.{key}"
            value = importlib.import_module(name) if name in MODULES else getattr(module, key)
            yield name
            if inspect.isclass(value):
                yield from members(
                    name, value, is_constructed=key not in ("Client", "Server", "FutureObject")
                )
            elif callable(value):
                yield from parameters(name, value)
    for name, cls in RETURNED.items():
        yield from members(name, cls, is_constructed=False)
    for option in dataclasses.fields(Options):
        yield f"option {option.name} = {getattr(Options(), option.name)!r}"


def commands(name="asyncluster", command=main):
    yield f"command {name}"
    for each in command.params:
        if isinstance(each, click.Argument):
            yield f"command {name} {each.name.upper()}{'' if each.required else ' (optional)'}"
        else:
            for flag in (*each.opts, *each.secondary_opts):
                value = "" if each.is_flag else " VALUE"
                yield f"command {name} {flag}{value}{' (required)' if each.required else ''}"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for key in command.list_commands(context):
            yield from commands(f"{name} {key}", command.get_command(context, key))


def routes_and_variables():
    """The servers' own tests show that these work."""
    for path in Path(asyncluster.__file__).parent.rglob("*.py"):
        source = path.read_text()
        server = "monitor" if path.parent.name == "monitor" else path.stem
        for method, route in re.findall(r'web\.(get|post)\("(/[^"]*)"', source):
            yield f"route {server} {method.upper()} {route}"
        for variable in re.findall(r'"(ASYNCLUSTER_(?!FORK_SERVER)[A-Z_]+)"', source):
            yield f"variable {variable}"


def surface():
    return {*names(), *commands(), *routes_and_variables()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
