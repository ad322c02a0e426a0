"""The signatures and docstrings that handles and groups show to `help`, `inspect` and notebooks.

They are read from the actor's class in this process, when somebody asks. The actor is never asked.
"""

import inspect
import textwrap
import weakref
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

_UNKNOWN = inspect.signature(lambda *args, **kwargs: None)

# In the order of their decoration, for the handles that other processes have made.
decorated: "weakref.WeakKeyDictionary[type, None]" = weakref.WeakKeyDictionary()


class Computed:
    """A ``__doc__`` or ``__signature__`` that is computed for each instance. The class has ``of_class``."""

    def __init__(self, compute: Callable[[Any], object], of_class: object = None) -> None:
        self._compute, self._of_class = compute, of_class

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self._of_class if instance is None else self._compute(instance)

    def __set__(self, instance: object, value: object) -> None:
        """`property` gives each instance the docstring of its getter, which would hide this one."""


class Described:
    """An actor's class, as far as this process knows it. Only the creator has ``cls``."""

    def __init__(self, name: str, methods: Sequence[str], cls: weakref.ref[type] | None) -> None:
        self._name, self._methods, self._cls = name, methods, cls

    def public_names(self) -> list[str]:
        names = {*self._methods, *(name for base in self._bases() for name in vars(base))}
        return [name for name in names if not name.startswith("_")]

    def signature(self, name: str) -> inspect.Signature:
        """Return that of a method, as it is called on an instance."""
        if not (owners := self._owners(name)):
            return _UNKNOWN
        member = vars(owners[0])[name]
        is_bound = isinstance(member, staticmethod | classmethod) or not hasattr(type(member), "__get__")
        try:
            function = getattr(owners[0], name)
            return inspect.signature(function if is_bound else MethodType(function, object()))
        except (AttributeError, TypeError, ValueError):  # it is no function, or one in C that does not say
            return _UNKNOWN

    def docstring(self, name: str) -> str | None:
        """Return that of a method, or else of one that it overrides."""
        for owner in self._owners(name):
            member = getattr(owner, name, None)
            if member is not None and isinstance(text := member.__doc__, str):
                return inspect.cleandoc(text)
        return None

    def overview(self) -> str:
        """Return the class's docstring, followed by each public method's signature and docstring."""
        parts = [inspect.cleandoc(cls.__doc__) for cls in self._bases()[:1] if isinstance(cls.__doc__, str)]
        for name in self._methods:
            if not name.startswith("_"):
                text = textwrap.indent(self.docstring(name) or "", "    ")
                parts.append(f"{name}{self.signature(name)}\n{text}".rstrip())
        return "\n\n".join(parts)

    def _bases(self) -> Sequence[type]:
        if self._cls and (cls := self._cls()) is not None:
            return cls.__mro__
        for cls in reversed([each() for each in decorated.keyrefs()]):
            if (
                cls is not None
                and cls.__name__ == self._name
                and all(hasattr(cls, name) for name in self._methods)
            ):
                return cls.__mro__
        return ()

    def _owners(self, name: str) -> list[type]:
        return [base for base in self._bases() if name in vars(base)]
