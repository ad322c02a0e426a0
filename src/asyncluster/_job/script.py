"""The script's classes and functions, for the processes that an actor spawns.

`multiprocessing` sends them by name, and expects its children to run the script again, which never
happens here. So each spawned child is first given the ones that this process has.
"""

import multiprocessing
from typing import Any

from asyncluster._serialization import definitions, values
from asyncluster._serialization.parcels import unwrap
from asyncluster.errors import SerializationError


def adopt() -> None:
    """Stand in for the script's ``__main__``, here and in the children that this process spawns."""
    # A process's configuration is unpickled before its target, and is not pickled under fork.
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    config["asyncluster script"] = _Script(definitions.adopt_main())


class _Script:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace

    def __reduce__(self) -> tuple[Any, ...]:
        adopted = [each for each in self._namespace.values() if getattr(each, "__module__", "") == "__main__"]
        try:
            payload, buffers = values.dumps(adopted)
        except SerializationError:  # the child may well need none of it
            payload, buffers = values.dumps(None)
        return _arrive, (unwrap(payload)[0], [bytearray(buffer) for buffer in buffers])


def _arrive(payload: bytes | None, buffers: list[bytearray]) -> _Script:
    namespace = definitions.adopt_main()
    values.loads(payload, buffers)
    return _Script(namespace)
