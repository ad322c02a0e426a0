"""How type checkers see decorated classes, functions and methods. None of this exists at run time.

``P`` is the parameters, ``R`` the result, and ``C`` what a call gives in that face: ``Call[R]``, ``R`` or
``CallFuture[R]``. ``T`` is the user's class, and ``H`` its handle.
"""

from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import (
    Any,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    Unpack,
    overload,
)

from asyncluster._caller.futures import CallFuture
from asyncluster._caller.handles import ActorHandle, FutureHandle
from asyncluster._caller.mapping import Results
from asyncluster._caller.markers import Actor, BlockingActor
from asyncluster._caller.option_types import ClassKeywords, FunctionKeywords, MapKeywords, MethodKeywords
from asyncluster._caller.refs import Ref
from asyncluster._caller.waiters import Call

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)
C_co = TypeVar("C_co", covariant=True)
T_co = TypeVar("T_co", covariant=True)
H_co = TypeVar("H_co", covariant=True)
A1 = TypeVar("A1")
A2 = TypeVar("A2")
A3 = TypeVar("A3")
A4 = TypeVar("A4")
AnyActor = TypeVar("AnyActor", bound=Actor)
AnyBlockingActor = TypeVar("AnyBlockingActor", bound=BlockingActor)

MYPY = False  # mypy takes this name for true. pyright reads both branches, and keeps the later definition.

# Calling

class RefOrCall(Protocol[R_co]):
    """What arrives as its value when it is a whole argument."""

    def __await__(self) -> Generator[Any, None, R_co]: ...
    def _watch(self, watcher: Callable[[Any], object]) -> None: ...

_Or: TypeAlias = T | RefOrCall[T]

class _Takes(Protocol[T_co]):
    """As the type of ``self``, it takes the parameters apart."""

    @property
    def _parameters(self) -> T_co: ...

class Sender(Generic[P, C_co]):
    @property
    def _parameters(self) -> Callable[P, object]: ...

    if MYPY:  # the plugin lets every parameter take a `RefOrCall`, and one signature gives clearer errors
        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> C_co: ...
    else:
        @overload
        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> C_co: ...
        @overload
        def __call__(self: _Takes[Callable[Q, object]], /, *args: Q.args, **kwargs: Q.kwargs) -> C_co: ...
        @overload
        def __call__(self: _Takes[Callable[[A1], object]], a: _Or[A1], /) -> C_co: ...
        @overload
        def __call__(self: _Takes[Callable[[A1, A2], object]], a: _Or[A1], b: _Or[A2], /) -> C_co: ...
        @overload
        def __call__(
            self: _Takes[Callable[[A1, A2, A3], object]], a: _Or[A1], b: _Or[A2], c: _Or[A3], /
        ) -> C_co: ...
        @overload
        def __call__(
            self: _Takes[Callable[[A1, A2, A3, A4], object]],
            a: _Or[A1],
            b: _Or[A2],
            c: _Or[A3],
            d: _Or[A4],
            /,
        ) -> C_co: ...

class Method(Sender[P, C_co], Generic[P, R_co, C_co]):
    @property
    def ref(self) -> Sender[P, Ref[R_co]]: ...
    def options(self, **options: Unpack[MethodKeywords]) -> Self: ...

class _Mapper(Sender[P, C_co], Generic[P, R_co, C_co]):
    @overload
    def map(
        self: _Takes[Callable[[A1], object]],
        a: Iterable[_Or[A1]],
        /,
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[MapKeywords],
    ) -> Results[R_co]: ...
    @overload
    def map(
        self: _Takes[Callable[[A1], object]],
        a: Iterable[_Or[A1]],
        /,
        *,
        return_exceptions: bool,
        **options: Unpack[MapKeywords],
    ) -> Results[R_co | BaseException]: ...
    @overload
    def map(
        self,
        a: Iterable[Any],
        b: Iterable[Any],
        /,
        *others: Iterable[Any],
        return_exceptions: Literal[False] = False,
        **options: Unpack[MapKeywords],
    ) -> Results[R_co]: ...
    @overload
    def map(
        self,
        a: Iterable[Any],
        b: Iterable[Any],
        /,
        *others: Iterable[Any],
        return_exceptions: bool,
        **options: Unpack[MapKeywords],
    ) -> Results[R_co | BaseException]: ...

class GroupMethod(_Mapper[P, R_co, C_co]):
    """Only the plugin gives these."""

    @property
    def ref(self) -> Sender[P, list[Ref[R_co]]]: ...
    def each(self, /, *columns: Iterable[Any], **keyword_columns: Iterable[Any]) -> C_co: ...
    def options(self, **options: Unpack[MethodKeywords]) -> Self: ...

# Functions

class Function(_Mapper[P, R_co, C_co]):
    __name__: str
    @property
    def ref(self) -> Sender[P, Ref[R_co]]: ...
    def options(self, **options: Unpack[FunctionKeywords]) -> Self: ...

class FunctionDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Function[P, R, Call[R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Function[P, R, Call[R]]: ...

class BlockingFunctionDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Function[P, R, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Function[P, R, R]: ...

class FutureFunctionDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Coroutine[Any, Any, R]], /) -> Function[P, R, CallFuture[R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Function[P, R, CallFuture[R]]: ...

# Classes

class ActorClass(Sender[P, H_co], Generic[P, T_co, H_co]):
    @property
    def _parameters(self) -> type[T_co]:
        """pyright gives a dataclass its constructor only after the decorators, too late for ``P``."""

    def options(self, **options: Unpack[ClassKeywords]) -> ActorClass[P, T_co, H_co]: ...
    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: object) -> None: ...
    def __getitem__(self, parameters: Any, /) -> Any: ...
    def __or__(self, other: Any, /) -> Any: ...
    def __ror__(self, other: Any, /) -> Any: ...

if MYPY:
    DecoratedClass = ActorClass
else:
    class DecoratedClass(ActorClass[P, T_co, H_co], type, Protocol[P, T_co, H_co]):
        """pyright gives the class's name this type, also in annotations, `isinstance` and lists of bases.

        It allows those uses for an instance of `type`. And anything fits a protocol that has no members
        of its own, so such an annotation rejects neither a handle nor a plain instance.
        """

class ClassDecorator(Protocol):
    @overload
    def __call__(self, cls: type[AnyActor], /) -> type[AnyActor]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, cls: Callable[P, T], /) -> DecoratedClass[P, T, ActorHandle[T]]: ...

class BlockingClassDecorator(Protocol):
    @overload
    def __call__(self, cls: type[AnyBlockingActor], /) -> type[AnyBlockingActor]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, cls: Callable[P, T], /) -> DecoratedClass[P, T, T]: ...

class FutureClassDecorator(Protocol):
    def __call__(self, cls: Callable[P, T], /) -> DecoratedClass[P, T, FutureHandle[T]]: ...
