"""The names under which stored pickles know asyncluster's own classes and functions.

A pickle names what rebuilds each object. Ours go into a store as ``resolve(stable name)``, so the code
behind a name is free to move. Only `resolve` has to stay where it is.

A name in this table is never taken out, and what it leads to keeps taking the arguments and the
attributes that were stored with it.
"""

import functools
import pickle
import pkgutil
import sys
from typing import IO, Any

# Stable name: where it is today, and then the module and name that the first release wrote for it.
_TABLE = {
    "actor itself": ("asyncluster._job.state:the_actor", "_job.state the_actor"),
    "actor ref": ("asyncluster._wire.messages:ActorRef", "_wire.messages ActorRef"),
    "address": ("asyncluster._wire.addresses:Address", "_wire.addresses Address"),
    "blocking actor base": ("asyncluster._caller.markers:BlockingActor",),
    "cached function": ("asyncluster._serialization.wrappers:_cache", "_wire.wrappers _cache"),
    "child": ("asyncluster._job.state:the_child", "_job.state the_child"),
    "class by name": (
        "asyncluster._serialization.definitions:find_plain",
        "_wire.definitions _import_original",
    ),
    "class by value": (
        "asyncluster._serialization.identities:find_or_make",
        "_wire.definitions _find_or_make_class",
    ),
    "class filling": ("asyncluster._serialization.classes:fill",),
    "class member": ("asyncluster._serialization.classes:set_early",),
    "class members": ("asyncluster._serialization.definitions:_fill_class", "_wire.definitions _fill_class"),
    "class skeleton": ("asyncluster._serialization.classes:make",),
    "client": ("asyncluster.client:own_client",),
    "code": ("asyncluster.store.bytecode:make_code",),
    "compiled function": ("asyncluster._serialization.wrappers:_compile",),
    "decorated class": ("asyncluster._caller.classes:RemoteClass", "_caller.classes RemoteClass"),
    "decorated function": ("asyncluster._caller.functions:RemoteFunction",),
    "dispatch cases": ("asyncluster._serialization.wrappers:_register", "_wire.wrappers _register"),
    "enum member": ("asyncluster._serialization.enums:find_or_make",),
    "enum member state": ("asyncluster._serialization.enums:fill",),
    "exception": ("asyncluster._serialization.pickler:_rebuild_exception",),
    "function options": ("asyncluster._caller.options:FunctionOptions",),
    "function state": (
        "asyncluster._serialization.definitions:_fill_function",
        "_wire.definitions _fill_function",
    ),
    "future handle": ("asyncluster._caller.handles:FutureHandle", "_caller.handles FutureHandle"),
    "gang ref": ("asyncluster._wire.messages:GangRef",),
    "group": ("asyncluster.group:with_members", "group with_members"),
    "group method": ("asyncluster.group:_Method", "group _Method"),
    "handle": ("asyncluster._caller.handles:handle_for", "_caller.handles handle_for"),
    "handle by name": ("asyncluster._caller.handles:handle_by_name",),
    "handle in a state": ("asyncluster._job.state:the_other",),
    "identity": ("asyncluster._serialization.pickler:_identity",),
    "late alias": ("asyncluster._serialization.typing_objects:make_late_alias",),
    "late alias value": ("asyncluster._serialization.typing_objects:fill_late_alias",),
    "local store": ("asyncluster.store.local:LocalBackend", "store.local LocalBackend"),
    "make call": ("asyncluster._caller.handles:make_call", "_caller.handles make_call"),
    "map": ("asyncluster._caller.mapping:Results", "_caller.mapping Results"),
    "method": ("asyncluster._caller.handles:_method",),
    "object info": ("asyncluster.store.records:ObjectInfo", "store.records ObjectInfo"),
    "options": ("asyncluster._caller.options:Options", "_caller.options Options"),
    "own handle": ("asyncluster._job.state:the_own_handle",),
    "parameter": ("asyncluster.paramserver._parameters:_Parameter", "paramserver._parameters _Parameter"),
    "plain class": ("asyncluster._caller.classes:plain_class", "_caller.classes plain_class"),
    "property": ("asyncluster._serialization.oddities:_make_property",),
    "ref to a failure": ("asyncluster._caller.refs:saved_failure",),
    "ref to a value": ("asyncluster._caller.refs:saved_value",),
    "send call": ("asyncluster._caller.handles:send_call", "_caller.handles send_call"),
    "set attributes": ("asyncluster._serialization.pickler:set_attributes",),
    "shipped code": ("asyncluster._wire.messages:ShippedCode", "_wire.messages ShippedCode"),
    "store": ("asyncluster.store.api:SHA1Store", "store.front SHA1Store"),
    "typing object": ("asyncluster._serialization.typing_objects:find_or_make",),
    "usage": ("asyncluster.store.records:Usage", "store.records Usage"),
    "xparl actor count": ("asyncluster.compat.parl._client:_ActorCount", "compat.parl._client _ActorCount"),
    "xparl class": ("asyncluster.compat.parl._classes:_decorated", "compat.parl._classes _decorated"),
    "xparl client": ("asyncluster.compat.parl._client:Client", "compat.parl._client Client"),
    "xparl future proxy": (
        "asyncluster.compat.parl._proxies:FutureProxy",
        "compat.parl._proxies FutureProxy",
    ),
    "xparl json": ("asyncluster.compat.parl._monitor:_Json", "compat.parl._monitor _Json"),
    "xparl proxy": ("asyncluster.compat.parl._proxies:BlockingProxy", "compat.parl._proxies BlockingProxy"),
    # The first release stored a client with its insides. They come back as inert attributes.
    "old token": ("asyncluster.store.aliases:_OldToken", "_wire.tokens Token"),
    "old client part": (
        "types:SimpleNamespace",
        "_caller.membership Membership",
        "cluster Connecting",
        "cluster _Request",
    ),
}
_PUBLIC_MODULES = (
    "asyncluster",
    "asyncluster.sync",
    "asyncluster.paramserver",
    "asyncluster.sync.paramserver",
    "asyncluster.compat.parl",
    "asyncluster.compat.parl.exceptions",
    "asyncluster.compat.wgit",
)

_BY_PLACE = {today: name for name, (today, *_) in _TABLE.items()}
_BY_OLD_PLACE = {f"asyncluster.{old}": name for name, (_, *olds) in _TABLE.items() for old in olds}


class _OldToken(str):
    """Unlike `str`, it takes the attribute that was stored with it."""


def resolve(name: str) -> Any:
    """Return what a stable name stands for. That of a public class or function is its public name."""
    return pkgutil.resolve_name(_TABLE[name][0] if name in _TABLE else name)


def stable_name(definition: Any) -> str:
    """Return the name under which one of our classes or functions is stored."""
    name = definition.__qualname__
    if stable := _BY_PLACE.get(f"{definition.__module__}:{name}"):
        return stable
    for module in filter(None, map(sys.modules.get, _PUBLIC_MODULES)):
        if name.partition(".")[0] in module.__all__ and _find(module, name) is definition:
            return f"{module.__name__}:{name}"
    raise pickle.PicklingError(f"it holds a {name}, which is a part of asyncluster's own workings")


def _find(module: object, qualname: str) -> object:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), qualname.split("."), module)


class Unpickler(pickle.Unpickler):
    """Also follows the names that the first release wrote."""

    def find_class(self, module: str, name: str) -> Any:
        outer, _, inner = name.partition(".")
        if stable := _BY_OLD_PLACE.get(f"{module} {outer}"):
            return getattr(resolve(stable), inner) if inner else resolve(stable)
        return super().find_class(module, name)


def load(file: IO[bytes], **options: Any) -> Any:
    """With `Unpickler`, this lets the module stand in for `pickle` in `torch.load`."""
    return Unpickler(file, **options).load()
