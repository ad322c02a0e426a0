"""Arrays and tensors as (dtype, shape, bytes), and back.

numpy and torch are imported where they are needed: whoever holds such a value has loaded them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from asyncluster._wire.buffers import allocate

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

Shape = tuple[int, ...]


def split_array(array: NDArray[Any]) -> tuple[Any, Shape, bool, NDArray[Any]]:
    """Return dtype, shape, whether the order is Fortran's, and the bytes: a view where possible."""
    dtype, flags = array.dtype, array.flags
    fortran = flags.f_contiguous and not flags.c_contiguous
    flat = array.ravel("F" if fortran else "C")
    return dtype.char if dtype.isbuiltin == 1 else dtype, array.shape, fortran, flat.view("B")


def join_array(dtype: Any, shape: Shape, fortran: bool, data: Any) -> NDArray[Any]:
    """Return an array over ``data``, without copying."""
    import numpy

    return numpy.ndarray(shape, dtype, data, 0, None, "F" if fortran else "C")


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether (dtype, shape, bytes) describes ``tensor`` in full."""
    import torch

    return (
        tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def _has_memory(tensor: torch.Tensor) -> bool:
    """Zero tensors and those of lazy devices have none. Their views count their offsets from null."""
    return tensor.data_ptr() != tensor.storage_offset() * tensor.element_size()


def is_in_storage(tensor: torch.Tensor, end: int) -> bool:
    """Whether the memory up to that address is really the tensor's. A storage may be absent, or shrunk."""
    start = (storage := tensor.untyped_storage()).data_ptr()
    return start != 0 and end <= start + storage.nbytes()


def plain_address(tensor: torch.Tensor) -> int:
    """Return where a dense tensor's numbers lie in this process, in row-major order. 0 if they do not."""
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_neg() or tensor.is_conj():
        return 0
    address = tensor.data_ptr()
    return address if is_in_storage(tensor, address + tensor.nbytes) else 0


def tie_key(tensor: torch.Tensor) -> tuple[object, ...] | None:
    """Return a key that is equal for tensors that are the same view of the same memory, if it has any."""
    if not (tensor.numel() and _has_memory(tensor)):
        return None
    place = tensor.device, tensor.data_ptr()
    return place, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def copyable(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view with the same bytes that torch can copy, as it cannot its dtypes of less than a byte."""
    import torch

    return tensor.view(torch.uint8) if tensor.element_size() == 1 and not tensor.is_neg() else tensor


def split_tensor(tensor: torch.Tensor) -> tuple[str, Shape, NDArray[Any]]:
    """Return dtype, shape and the bytes in row-major order on the CPU: a view where possible."""
    import numpy
    import torch

    dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    if not tensor.numel():
        return dtype, shape, allocate(0)
    plain = tensor.detach().as_subclass(torch.Tensor)
    if plain._is_zerotensor():
        plain = torch.zeros(shape, dtype=plain.dtype, device="cpu")
    elif plain.device.type in ("cpu", "cuda") and not _has_memory(plain):
        raise ValueError("the tensor has no memory: its storage has been freed, or it is being traced")
    compact = copyable(plain.resolve_conj().resolve_neg()).contiguous().cpu()
    flat = compact.as_strided((compact.numel(),), (1,)).view(torch.uint8)
    # Tensor.numpy() would mark the user's storage as not resizable for good.
    return dtype, shape, numpy.from_dlpack(flat)


def join_tensor(dtype: str, shape: Shape, data: Any, *, copy: bool = False) -> torch.Tensor:
    """Return a tensor over ``data``, or over a copy of it."""
    import torch

    if not len(data):
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    flat = torch.frombuffer(data, dtype=torch.uint8)
    return (flat.clone() if copy else flat).view(getattr(torch, dtype)).view(shape)
