"""Exceptions on their way from an actor to its caller.

The text always arrives. The exception itself arrives if it can be pickled, rebuilt and raised.
"""

import linecache
import re
import traceback
from collections.abc import Sequence
from typing import Any

from asyncluster._serialization import values
from asyncluster._serialization.parcels import Parcel, unwrap
from asyncluster.errors import RemoteError, ResourceError, SerializationError

MAX_TEXT_LENGTH = 256 << 10  # of the summary and of the traceback; the exception itself is not cut

_BARE_FRAME = re.compile(
    r'^(?P<margin>[ |]+)File "(?P<file>.+)", line (?P<line>\d+), in .*\n(?!(?P=margin)  )', re.M
)


def format_failure(error: BaseException) -> str:
    """Return the traceback, without the frames in which asyncluster called the user's code."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("asyncluster._"):
        frames = frames.tb_next
    try:
        return _shorten("".join(traceback.format_exception(type(error), error, frames)).rstrip())
    except Exception:
        return _shorten(values.describe(error))


def encode_failure(error: BaseException, origin: str) -> values.Encoded:
    """``origin`` names the method, the actor and the worker."""
    payload, buffers, obstacle = None, (), None
    try:
        payload, buffers = values.dumps(error)  # type: ignore[assignment]
    except SerializationError as failure:
        obstacle = _shorten(str(failure))
    summary = _shorten(values.describe(error))
    payload, held = unwrap(payload)
    fields = values.type_name(type(error)), summary, origin, format_failure(error), obstacle, payload
    return Parcel(fields, held) if held else fields, buffers


def trace_of(encoded: Any) -> str:
    """Return the traceback from the first part of what `encode_failure` gives."""
    return str(unwrap(encoded)[0][3])


def decode_failure(failure: tuple[Any, ...], buffers: Sequence[Any], *, awaited: bool) -> Exception:
    """Return what to raise in the caller. ``awaited`` is whether it has to pass through a future."""
    type_name, summary, origin, trace, obstacle, payload = failure
    trace = _BARE_FRAME.sub(_add_source_line, trace)
    error = None
    if obstacle is None:
        try:
            error = values.loads(payload, buffers)
        except (SerializationError, ResourceError) as unbuilt:
            obstacle = str(unbuilt)
    # Raised as themselves, CancelledError, KeyboardInterrupt and their like would act on the caller.
    if isinstance(error, Exception) and not (awaited and isinstance(error, StopIteration)):
        cause = RemoteError(f"in {origin}:\n{trace}", type_name=type_name, remote_traceback=trace)
        BaseException.__setattr__(error, "__cause__", cause)  # it may be a frozen dataclass
        return error
    note = f"\n(It could not travel as itself: {obstacle})" if obstacle else ""
    return RemoteError(f"{summary}\nin {origin}:\n{trace}{note}", type_name=type_name, remote_traceback=trace)


def _add_source_line(frame: re.Match[str]) -> str:
    """The job has no source for a notebook's cell, or a script on another machine. The caller does."""
    line = linecache.getline(frame["file"], int(frame["line"])).strip()
    return f"{frame[0]}{frame['margin']}  {line}\n" if line else frame[0]


def _shorten(text: str) -> str:
    half = MAX_TEXT_LENGTH // 2
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:half]} [...] {text[-half:]}"
