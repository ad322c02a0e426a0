"""Type variables that default to `Any`, so that a bare ``Ref`` or ``Group`` is still a complete annotation.

`typing.TypeVar` takes a default only from Python 3.13. The checkers bring their own ``typing_extensions``.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", default=Any)
    T_co = TypeVar("T_co", covariant=True, default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T")
    T_co = TypeVar("T_co", covariant=True)
