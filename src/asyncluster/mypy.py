"""The mypy plugin. Turn it on with ``plugins = ["asyncluster.mypy"]``.

mypy ignores what a class decorator returns, and no annotation can turn a class's methods into a handle's.
So this notes which classes are decorated, and then supplies the types in ``_caller/typed.pyi``.
"""

import functools
from collections.abc import Callable
from typing import cast

from mypy import nodes, types
from mypy.checker import TypeChecker
from mypy.erasetype import erase_typevars
from mypy.plugin import (
    AttributeContext,
    ClassDefContext,
    FunctionContext,
    FunctionSigContext,
    MethodContext,
    MethodSigContext,
    Plugin,
)
from mypy.plugins.common import add_attribute_to_class, add_method_to_class
from mypy.typeops import bind_self
from mypy.types import CallableType, Instance, Type, get_proper_type
from mypy.typevars import fill_typevars

_ASYNC, _BLOCKING, _FUTURES, _UNKNOWN = "async", "blocking", "futures", "unknown"
_KEY = "asyncluster"  # in a class's metadata, which mypy keeps in its cache

_TYPED = "asyncluster._caller.typed"
_ACTOR, _BLOCKING_ACTOR = "asyncluster._caller.markers.Actor", "asyncluster._caller.markers.BlockingActor"
_GROUP = "asyncluster.group.Group"
_DECORATORS = {"asyncluster.actor.remote_class": _ASYNC, "asyncluster.sync.remote_class": _BLOCKING}
_FUNCTION_DECORATORS = (
    "asyncluster.function.remote_function",
    "asyncluster.sync.remote_function",
    "asyncluster._caller.markers.method",
)
_GANGS = "asyncluster.placement.gang", "asyncluster.sync.placement.gang"
_HANDLES = {
    _ASYNC: "asyncluster._caller.handles.ActorHandle",
    _FUTURES: "asyncluster._caller.handles.FutureHandle",
}
_CALLS = {_ASYNC: "asyncluster._caller.waiters.Call", _FUTURES: "asyncluster._caller.futures.CallFuture"}
_GENERATORS = "typing.Generator", "typing.Iterator", "typing.AsyncGenerator", "typing.AsyncIterator"

_ANY = types.AnyType(types.TypeOfAny.special_form)


class AsynclusterPlugin(Plugin):
    def get_class_decorator_hook(self, fullname: str) -> Callable[[ClassDefContext], None] | None:
        return functools.partial(_note_class, _DECORATORS[fullname]) if fullname in _DECORATORS else None

    def get_function_signature_hook(
        self, fullname: str
    ) -> Callable[[FunctionSigContext], types.FunctionLike] | None:
        return self._constructor if _face_of(self._class(fullname)) else None

    def get_function_hook(self, fullname: str) -> Callable[[FunctionContext], Type] | None:
        if fullname in _FUNCTION_DECORATORS:
            return _decorated_function
        if fullname in _GANGS:
            return self._gang
        return self._created if _face_of(self._class(fullname)) else None

    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        is_decorator = fullname.startswith(_TYPED) and fullname.endswith("FunctionDecorator.__call__")
        return _decorated_function if is_decorator else None

    def get_method_signature_hook(
        self, fullname: str
    ) -> Callable[[MethodSigContext], types.FunctionLike] | None:
        is_sender = fullname.startswith(_TYPED) and fullname.endswith(".__call__")
        if (
            is_sender
            and (cls := self._class(fullname.rpartition(".")[0]))
            and cls.has_base(f"{_TYPED}.Sender")
        ):
            return lambda context: self._taking_refs(context.default_signature)
        return None

    def get_class_attribute_hook(self, fullname: str) -> Callable[[AttributeContext], Type] | None:
        owner, _, name = fullname.rpartition(".")
        if name == "options" and (cls := self._class(owner)) and _face_of(cls):
            return functools.partial(self._options, cls)
        return None

    def get_attribute_hook(self, fullname: str) -> Callable[[AttributeContext], Type] | None:
        owner, _, name = fullname.rpartition(".")
        # A `FutureHandle` has the `__getattr__` of its base.
        if owner in (_HANDLES[_ASYNC], "asyncluster._caller.handles.BlockingHandle", _GROUP):
            return None if name.startswith(("__", "_asyncluster_")) else functools.partial(self._member, name)
        return None

    def _class(self, fullname: str) -> nodes.TypeInfo | None:
        found = self.lookup_fully_qualified(fullname)
        return found.node if found and isinstance(found.node, nodes.TypeInfo) else None

    def _instance(self, fullname: str, *arguments: Type) -> Instance:
        cls = self._class(fullname)
        assert cls, fullname
        return Instance(cls, list(arguments))

    # Creating actors

    def _handle(self, plain: Type) -> Type:
        """Return the type of a handle, if ``plain`` is an instance of a decorated class."""
        if not isinstance(instance := get_proper_type(plain), Instance):
            return plain
        face = _face_of(instance.type)
        if face in (None, _BLOCKING) or (face == _ASYNC and instance.type.has_base(_ACTOR)):
            return plain
        return self._instance(_HANDLES[face], instance) if face in _HANDLES else _ANY

    def _constructor(self, context: FunctionSigContext) -> CallableType:
        signature = context.default_signature
        return self._taking_refs(signature) if _names_a_class(context.context) else signature

    def _created(self, context: FunctionContext) -> Type:
        plain = context.default_return_type
        return self._handle(plain) if _names_a_class(context.context) else plain

    def _gang(self, context: FunctionContext) -> Type:
        result = get_proper_type(context.default_return_type)
        if not isinstance(result, Instance):
            return result
        if result.type.fullname == _GROUP:
            return self._instance(_GROUP, self._handle(result.args[0]))
        group = self._gang(context._replace(default_return_type=result.args[-1]))  # of the coroutine
        return result.copy_modified(args=[*result.args[:-1], group])

    def _options(self, cls: nodes.TypeInfo, context: AttributeContext) -> Type:
        constructor = get_proper_type(context.type)
        if not isinstance(constructor, types.FunctionLike):  # as for `cls.options` in a classmethod
            return context.default_attr_type
        plain = erase_typevars(fill_typevars(cls))
        decorated = self._instance(
            f"{_TYPED}.ActorClass", _parameters(constructor), plain, self._handle(plain)
        )
        return _look_up("options", decorated, context)

    # Calling them

    def _taking_refs(self, signature: CallableType) -> CallableType:
        def widened(kind: Type) -> Type:
            if isinstance(get_proper_type(kind), types.AnyType | types.ParamSpecType | types.UnpackType):
                return kind
            return types.UnionType([kind, self._instance(f"{_TYPED}.RefOrCall", kind)])

        return signature.copy_modified(arg_types=[widened(kind) for kind in signature.arg_types])

    def _member(self, name: str, context: AttributeContext) -> Type:
        """Return the type of a name on a handle or a group."""
        owner = get_proper_type(context.type)
        if not isinstance(owner, Instance) or not owner.args:
            return context.default_attr_type
        is_group = owner.type.fullname == _GROUP
        if (found := _face_and_class(owner.args[0] if is_group else owner)) is None:
            return context.default_attr_type
        face, plain = found
        member = get_proper_type(_look_up(name, plain, context))
        if method := self._parameters_and_result(member, plain.type.get(name)):
            parameters, result = method
            given = self._instance("builtins.list", result) if is_group else result
            call = given if face == _BLOCKING else self._instance(_CALLS[face], given)
            return self._instance(
                f"{_TYPED}.{'GroupMethod' if is_group else 'Method'}", parameters, result, call
            )
        if _may_be_called(member):
            return _ANY
        value = self._instance("builtins.list", member) if is_group else member
        return self._instance("typing.Awaitable", value) if face == _ASYNC else value

    def _parameters_and_result(
        self, member: types.ProperType, symbol: nodes.SymbolTableNode | None
    ) -> tuple[Type, Type] | None:
        """Return None unless it is a method."""
        if isinstance(member, Instance) and member.type.fullname == f"{_TYPED}.Method":
            return member.args[0], member.args[1]
        definition = symbol.node if symbol else None
        if isinstance(definition, nodes.OverloadedFuncDef):
            definition = definition.items[0]
        if not isinstance(definition, nodes.FuncDef | nodes.Decorator) or not isinstance(
            member, types.FunctionLike
        ):
            return None
        if isinstance(definition, nodes.Decorator) and definition.var.is_property:
            return None
        result = get_proper_type(_erased(member).ret_type) if isinstance(member, CallableType) else _ANY
        if isinstance(result, Instance) and result.type.fullname == "typing.Coroutine":
            result = get_proper_type(result.args[2])
        if isinstance(result, Instance) and result.type.fullname in _GENERATORS:
            result = self._instance("asyncluster._caller.streams.Stream", result.args[0])
        return _parameters(member), result


def _note_class(face: str, context: ClassDefContext) -> None:
    if face == _BLOCKING and isinstance(call := context.reason, nodes.CallExpr) and "wait" in call.arg_names:
        wait = context.api.parse_bool(call.args[call.arg_names.index("wait")])
        face = {True: _BLOCKING, False: _FUTURES, None: _UNKNOWN}[wait]
    cls = context.cls.info
    cls.metadata[_KEY] = {"face": face}
    if cls.get("options") is None:
        add_attribute_to_class(context.api, context.cls, "options", _ANY, is_classvar=True)
    if face == _BLOCKING and cls.get("__enter__") is None:
        add_method_to_class(context.api, context.cls, "__enter__", [], fill_typevars(cls))
        add_attribute_to_class(context.api, context.cls, "__exit__", _ANY, is_classvar=True)


def _decorated_function(context: FunctionContext | MethodContext) -> Type:
    """A function that returns a bare type variable fits the overload for ``async def``. Undo that."""
    made = get_proper_type(context.default_return_type)
    function = (
        get_proper_type(context.arg_types[0][0]) if context.arg_types and context.arg_types[0] else None
    )
    if not (isinstance(made, Instance) and made.args and isinstance(function, CallableType)):
        return made
    if get_proper_type(function.ret_type) not in function.variables:
        return made
    if made.type.name == "MarkedMethod":
        return made.copy_modified(args=[_parameters(bind_self(function)), _ANY, _ANY])
    call = get_proper_type(made.args[2])
    given = call.copy_modified(args=[_ANY]) if isinstance(call, Instance) else _ANY
    return made.copy_modified(args=[_parameters(function), _ANY, given])


def _face_of(cls: nodes.TypeInfo | None) -> str | None:
    """Return None unless the class itself is decorated: a subclass of such a class is a plain one."""
    return cls.metadata.get(_KEY, {}).get("face") if cls else None


def _face_and_class(handle: Type) -> tuple[str, Instance] | None:
    if not isinstance(instance := get_proper_type(handle), Instance):
        return None
    for face, fullname in _HANDLES.items():
        if instance.type.fullname == fullname:
            plain = get_proper_type(instance.args[0])
            return (face, plain) if isinstance(plain, Instance) else None
    if instance.type.has_base(_ACTOR):
        return _ASYNC, instance
    if instance.type.has_base(_BLOCKING_ACTOR) or _face_of(instance.type) == _BLOCKING:
        return _BLOCKING, instance
    return None


def _names_a_class(call: nodes.Context) -> bool:
    """Whether it is ``Cls(...)``, rather than ``cls(...)`` or ``original(Cls)(...)``, which are plain."""
    callee = call.callee if isinstance(call, nodes.CallExpr) else None
    if isinstance(callee, nodes.IndexExpr):
        callee = callee.base
    return isinstance(callee, nodes.RefExpr) and isinstance(callee.node, nodes.TypeInfo | nodes.TypeAlias)


def _look_up(name: str, owner: Type, context: AttributeContext) -> Type:
    """mypy reports a missing name itself, with its suggestions."""
    expressions = cast(TypeChecker, context.api).expr_checker
    return expressions.analyze_external_member_access(name, owner, context.context)


def _may_be_called(member: types.ProperType) -> bool:
    """A handle can both read and call such an attribute, which no one type says."""
    if isinstance(member, Instance):
        return member.type.has_readable_member("__call__")
    return isinstance(member, types.AnyType | types.FunctionLike | types.TypeType)


def _erased(function: CallableType) -> CallableType:
    """Return it with `Any` for its own type variables, which a `Method` has no place for."""
    erased = erase_typevars(function, {variable.id for variable in function.variables})
    return cast(CallableType, erased).copy_modified(variables=[])


def _parameters(function: types.FunctionLike) -> types.Parameters:
    if not isinstance(function, CallableType):  # it has overloads
        return types.Parameters([_ANY, _ANY], [nodes.ARG_STAR, nodes.ARG_STAR2], [None, None])
    plain = _erased(function).with_unpacked_kwargs()
    return types.Parameters(plain.arg_types, plain.arg_kinds, plain.arg_names)


def plugin(version: str) -> type[Plugin]:
    return AsynclusterPlugin
