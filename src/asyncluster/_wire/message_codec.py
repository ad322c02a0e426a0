"""Control messages on the wire: each is ``[class name, [its fields' values]]``.

On arrival the values are checked against the annotations, further ones are ignored, and missing ones
at the end have their defaults. The records of `asyncluster.status` are maps within them.
"""

import operator
from typing import Any, dataclass_transform

import msgspec

from asyncluster._wire.frames import ProtocolError, encode

_KINDS: dict[str, type["Message"]] = {}


@dataclass_transform(frozen_default=True)
class Message(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Nothing in one may refer back to it: the garbage collector does not look at them.

    An `isinstance` or a ``case`` that does not fit is slow for these, so busy paths try the commonest first.
    """

    def __init_subclass__(cls) -> None:
        if _KINDS.setdefault(cls.__name__, cls) is not cls:
            raise TypeError(f"messages go by their names, and {cls.__name__} is taken; choose another")


def encode_message(message: Message, number: int = 0) -> bytes:
    name = type(message).__name__
    return encode((name, message, number) if number else (name, message))


def decode_message(body: Any) -> tuple[Message, int]:
    """Return the message, and its number as `peer` explains it."""
    try:
        name, fields, *numbered = body
        number = operator.index(*numbered) if numbered else 0
        return msgspec.convert(fields, _KINDS[name], builtin_types=(bytes,)), number
    except (KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise ProtocolError(f"a malformed control message arrived: {error!r}") from None
