"""Dicts of named arrays and tensors: checking them, and putting them on the wire."""

import ctypes
import functools
import pickle
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy

from asyncluster._serialization import numbers, tensors, values
from asyncluster._serialization.parcels import unwrap

Named = Mapping[str, Any] | Iterable[tuple[str, Any]]
Spec = tuple[bool, str, tensors.Shape]  # whether it is a tensor, dtype, shape

_MAX_LISTED = 8


def as_dict(what: str, named: Any) -> dict[str, Any]:
    """Take a mapping, or pairs such as ``named_parameters()`` gives."""
    try:
        if isinstance(named, str) or hasattr(named, "shape"):
            raise TypeError
        found = dict(named)
    except (TypeError, ValueError):
        raise TypeError(
            f"{what} must be a dict of arrays or tensors by name, not {values.type_name(type(named))}"
        ) from None
    for name in found:
        if not isinstance(name, str):
            raise TypeError(f"the names in {what} must be strings, not {name!r}")
    return found


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def spec_of(name: str, value: Any) -> Spec:
    tensor = is_tensor(value)
    if not (tensor or isinstance(value, numpy.ndarray | numpy.generic)):
        raise TypeError(f"{name!r} must be an array or a tensor, not {values.type_name(type(value))}")
    return tensor, _dtype_name(value.dtype), tuple(value.shape)


@functools.lru_cache(64)
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def is_trainable(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat", "complex"))


def fit_gradient(name: str, gradient: Any, spec: Spec) -> Any:
    """Return ``gradient`` as an array or a tensor like the parameter, or raise if it does not fit."""
    tensor, dtype, shape = spec_of(name, gradient)
    if shape != spec[2]:
        raise ValueError(f"the gradient for {name!r} has shape {shape}, but the parameter has {spec[2]}")
    if dtype != spec[1]:
        raise ValueError(f"the gradient for {name!r} has dtype {dtype}, but the parameter has {spec[1]}")
    if not is_trainable(dtype):
        raise ValueError(f"{name!r} has dtype {dtype}, and so takes no gradient; leave it out")
    if tensor and not spec[0]:  # that server may have no torch
        return gradient.detach().to_dense().numpy(force=True)
    return gradient if tensor else numpy.asarray(gradient, order="C")  # fused optimizers assume that order


def check_names(wanted: Iterable[str], known: Collection[str], holder: str) -> None:
    if unknown := [name for name in wanted if name not in known]:
        raise KeyError(f"{holder} has no {_list(unknown)}; it has {_list(known) or 'nothing'}")


def _list(names: Collection[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(repr, list(names)[:_MAX_LISTED])) + more


def encode(named: Mapping[str, Any]) -> values.Encoded:
    """Like `values.dumps`, but a tensor is only its numbers, which is several times cheaper to pickle."""
    items, tensor_names = dict(named), []
    for name, value in named.items():
        if is_tensor(value) and (data := bytes_of(value)) is not None:
            items[name] = _dtype_name(value.dtype), tuple(value.shape), pickle.PickleBuffer(data)
            tensor_names.append(name)
    payload, buffers = values.dumps((items, tensor_names))
    return unwrap(payload)[0], buffers


def bytes_of(value: Any) -> Any:
    """Return the numbers in row-major order, as a view where possible. None if they are not all there is.

    It is no memoryview: Python before 3.13 crashes when it collects one that a `PickleBuffer` has lent on.
    """
    if not is_tensor(value):
        return numpy.asarray(value).ravel().view("B")
    if not tensors.is_dense(value):
        return None
    if not (address := tensors.plain_address(value)):
        return tensors.split_tensor(value)[2]
    memory = _bytes_type(value.nbytes).from_address(address)  # much quicker than `split_tensor`
    memory.owner = value
    return memory


@functools.lru_cache(1024)
def _bytes_type(size: int) -> Any:
    return ctypes.c_ubyte * size


def decode(payload: bytes | None, buffers: Sequence[Any], place: str) -> dict[str, Any]:
    loaded: tuple[dict[str, Any], list[str]] = values.loads(payload, buffers, place)
    items, tensor_names = loaded
    if tensor_names:
        import torch
    for name in tensor_names:
        dtype, shape, data = items[name]
        if not len(data):
            items[name] = tensors.join_tensor(dtype, shape, data)
            continue
        flat = torch.frombuffer(numbers.writable(data), dtype=getattr(torch, dtype))
        items[name] = flat if len(shape) == 1 else flat.view(shape)
    return items
