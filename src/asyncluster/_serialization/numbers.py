"""How arrays, numpy's scalars and tensors are pickled for the wire.

Small ones are copied into the pickle, in as few steps as will do. Large ones lend it their memory.
"""

import ctypes
import functools
import importlib
import sys
from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

from asyncluster._serialization import tensors
from asyncluster._serialization.pickler import set_attributes
from asyncluster._serialization.tensors import is_in_storage

MIN_BUFFER_BYTES = 8 << 10  # smaller arrays are cheaper to copy into the pickle
# None is complex or quantized, so the short way need not ask whether a tensor is conjugated or has a scale.
_USUAL_DTYPES = "bool", "uint8", "int16", "int32", "int64", "bfloat16", "float16", "float32", "float64"

# The dict has the pickle's first tensor at each address, and further ones there by their `tensors.tie_key`.
Reducer = Callable[[Any, dict[Any, Any]], Any]

# These fill up as types are met, since neither library is imported for this.
reducers: dict[type, Reducer] = {}
_empty_tensors: dict[str, Any] = {}
_dtype_names: dict[Any, str] = {}
_numpy: Any = functools.cache(lambda: importlib.import_module("numpy"))
_torch: Any = functools.cache(lambda: importlib.import_module("torch"))

# The whole address space. Slicing this is several times as quick as any call through ctypes or torch.
_memory = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")


def reducer_for(kind: type) -> Reducer | None:
    numpy, tensor_type = sys.modules.get("numpy"), getattr(sys.modules.get("torch"), "Tensor", ())
    if numpy and kind is numpy.ndarray:
        return reducers.setdefault(kind, _reduce_array)
    if numpy and issubclass(kind, numpy.generic) and kind.__module__ == "numpy":
        return reducers.setdefault(kind, _reduce_scalar)
    if kind is tensor_type:
        _dtype_names.update({getattr(sys.modules["torch"], name): name for name in _USUAL_DTYPES})
        return reducers.setdefault(kind, _reduce_plain_tensor)
    return _reduce_tensor if issubclass(kind, tensor_type) else None


def _reduce_array(array: Any, _: object) -> Any:
    dtype = array.dtype
    is_usual = dtype.isbuiltin == 1 and dtype.kind in "biufc"
    if is_usual and array.nbytes < MIN_BUFFER_BYTES and (memory := array.data).c_contiguous:
        return make_small_array, (array.shape, dtype.char, bytearray(memory))
    if dtype.hasobject or not array.itemsize:
        return NotImplemented
    dtype, shape, fortran, data = tensors.split_array(array)
    return make_array, (dtype, shape, fortran, PickleBuffer(data.data))


def make_small_array(shape: tensors.Shape, dtype: str, data: bytearray) -> Any:
    return _numpy().ndarray(shape, dtype, data)


def make_array(dtype: Any, shape: tensors.Shape, fortran: bool, data: Any) -> Any:
    return tensors.join_array(dtype, shape, fortran, writable(data))


def writable(data: Any) -> Any:
    """pickle marks what came from read-only memory as read-only. Our copy is private, so undo that."""
    if type(data) is memoryview:
        return data.obj
    return bytearray(data) if type(data) is bytes else data


def _reduce_scalar(scalar: Any, _: object) -> Any:
    if scalar.dtype.char in "?bBhHiIlLqQefd" and (number := scalar.item()) == number:
        return make_scalar, (scalar.dtype.char, number)
    return NotImplemented


def make_scalar(dtype: str, number: float) -> Any:
    return _numpy().dtype(dtype).type(number)


def _reduce_plain_tensor(tensor: Any, ties: dict[Any, Any]) -> Any:
    """The short way, for a small one that lies in memory just as it is sent. It asks torch little."""
    try:
        name, shape = _dtype_names[tensor.dtype], tensor.shape
        address, size = tensor.data_ptr(), tensor.nbytes
        is_plain = tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_neg() or tensor.__dict__)
        is_plain = is_plain and 0 < size < MIN_BUFFER_BYTES and is_in_storage(tensor, address + size)
    except (KeyError, RuntimeError):  # an unusual dtype or layout
        return _reduce_tensor(tensor, ties)
    if not is_plain or address in ties:
        return _reduce_tensor(tensor, ties)
    ties[address] = tensor
    data = _memory[address : address + size].tobytes()
    return make_small_tensor, (name, data, tensor.requires_grad and tensor.is_leaf, *shape)


def make_small_tensor(dtype: str, data: bytes, requires_grad: bool, *shape: int) -> Any:
    """It has torch's own memory, as no other can be resized, which modules do to small buffers."""
    core = (torch := _torch())._C
    if (  # what torch allocates may have no memory, or a tracer would miss the writing
        core._len_torch_dispatch_stack()
        or core._len_torch_function_stack()
        or core._is_tracing()
        or core._are_functorch_transforms_active()
    ):
        return make_tensor(torch.Tensor, requires_grad, dtype, shape, data)
    if (model := _empty_tensors.get(dtype)) is None:
        model = _empty_tensors[dtype] = torch.empty(0, dtype=getattr(torch, dtype), device="cpu")
    tensor = model.new_empty(*shape) if shape else model.new_empty(())
    address = tensor.data_ptr()
    _memory[address : address + len(data)] = data
    return tensor.requires_grad_() if requires_grad else tensor


def _reduce_tensor(tensor: Any, ties: dict[Any, Any]) -> Any:
    import torch

    kind: Any = type(tensor)
    requires_grad = tensor.requires_grad and tensor.is_leaf
    if kind.__reduce_ex__ not in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__):
        return NotImplemented  # a subclass that knows better
    if not tensors.is_dense(tensor):
        if kind is not torch.Tensor or tensor.is_meta:
            return NotImplemented
        return tensor.detach().cpu().requires_grad_(requires_grad).__reduce_ex__(5)
    first = tensor
    if key := tensors.tie_key(tensor):
        first = ties.setdefault(tensor.data_ptr(), tensor)
        if first is not tensor and tensors.tie_key(first) != key:
            first = ties.setdefault(key, tensor)
    if first is tensor:
        dtype, shape, data = tensors.split_tensor(tensor)
        make, args = make_tensor, (kind, requires_grad, dtype, shape, PickleBuffer(data.data))
    else:
        make, args = make_tied_tensor, (kind, requires_grad, first)  # type: ignore[assignment]
    has_own_way = kind.__setstate__ is not torch.Tensor.__setstate__
    return make, args, tensor.__getstate__() or None, None, None, None if has_own_way else _set_state


def make_tensor(kind: type, requires_grad: bool, dtype: str, shape: tensors.Shape, data: Any) -> Any:
    plain = tensors.join_tensor(dtype, shape, writable(data), copy=len(data) < MIN_BUFFER_BYTES)
    return (
        plain if kind is type(plain) and not requires_grad else make_tied_tensor(kind, requires_grad, plain)
    )


def make_tied_tensor(kind: type, requires_grad: bool, first: Any) -> Any:
    return first._make_subclass(kind, first, requires_grad)


def _set_state(tensor: Any, state: Any) -> None:
    for attributes in state if isinstance(state, tuple) else [state]:  # the second are its slots
        set_attributes(tensor, attributes or {})
