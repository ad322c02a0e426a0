"""Types that are stored as a tag and a few plain parts, from which they are made again without pickle.

A tag that is in a store is never taken out of here, and keeps its parts.
"""

import datetime
import pathlib
import sys
from collections.abc import Callable
from typing import Any

Parts = tuple[Any, ...]

_PATHS = {kind: kind.__name__ for kind in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)}


def split(value: Any) -> Parts | None:
    """Return the tag and the parts, if it is such a value."""
    kind, torch, zoneinfo = type(value), sys.modules.get("torch"), sys.modules.get("zoneinfo")
    if kind in _PATHS:
        return _PATHS[kind], str(value)
    if kind is datetime.date:
        return "date", value.year, value.month, value.day
    if kind in (datetime.time, datetime.datetime) and (value.tzinfo is None or split(value.tzinfo)):
        date = (value.year, value.month, value.day) if kind is datetime.datetime else ()
        time = value.hour, value.minute, value.second, value.microsecond, value.tzinfo
        return kind.__name__, value.fold, *date, *time
    if kind is datetime.timedelta:
        return "timedelta", value.days, value.seconds, value.microseconds
    if kind is datetime.timezone:
        return "timezone", *value.__getinitargs__()
    if kind is range:
        return "range", value.start, value.stop, value.step
    if zoneinfo and kind is zoneinfo.ZoneInfo and value.key:
        return "ZoneInfo", value.key
    if torch and kind is torch.Size:
        return "torch.Size", *value
    if torch and kind is torch.device:
        return "torch.device", str(value)
    if torch and kind in (torch.dtype, torch.layout, torch.qscheme):
        return "torch.constant", str(value).removeprefix("torch.")
    return None


def split_tensor(value: Any) -> Parts | None:
    """The same for the tensors that are not dense or sparse, and for storages. Their ties are lost."""
    if not (torch := sys.modules.get("torch")):
        return None
    kind = type(value)
    if kind in (torch.UntypedStorage, torch.TypedStorage) and value.device.type == "meta":
        return None
    if kind is torch.UntypedStorage:
        return "torch.storage", torch.empty(0, dtype=torch.uint8, device=value.device).set_(value), None
    if kind is torch.TypedStorage:
        return "torch.storage", (split_tensor(value._untyped_storage) or ())[1], value.dtype
    if kind is torch.nn.Parameter:
        return (
            ("torch.Parameter", value.detach(), value.requires_grad) if split_tensor(value.detach()) else None
        )
    if kind is not torch.Tensor:
        return None
    if value.is_nested:
        return "torch.nested", value.requires_grad, value.dtype, *(each.detach() for each in value.unbind())
    if value.is_meta and value.layout is torch.strided:
        return "torch.meta", value.requires_grad, value.dtype, value.shape, value.stride()
    if not value.is_quantized:
        return None
    numbers = value.dtype, value.shape, value.int_repr().contiguous()
    if value.qscheme() == torch.per_tensor_affine:
        return "torch.quantized", *numbers, value.q_scale(), value.q_zero_point(), None
    scales = value.q_per_channel_scales(), value.q_per_channel_zero_points()
    return "torch.quantized", *numbers, *scales, value.q_per_channel_axis()


def join(tag: str, parts: list[Any], require_torch: Callable[[str], Any]) -> Any:
    """Raises `ValueError`, or what a constructor does, if they do not fit."""
    match tag, parts:
        case "PosixPath" | "PurePosixPath" | "PureWindowsPath", [str(text)]:
            return getattr(pathlib, tag)(text)
        case "date" | "timedelta" | "timezone", _:
            return getattr(datetime, tag)(*parts)
        case "time" | "datetime", [fold, *fields]:
            return getattr(datetime, tag)(*fields, fold=fold)
        case "range", _:
            return range(*parts)
        case "frozenset", _:
            return frozenset(parts)
        case "ZoneInfo", [str(key)]:
            import zoneinfo

            return zoneinfo.ZoneInfo(key)
        case _ if tag.startswith("torch."):
            return _join_for_torch(require_torch(f"reading a {tag[:40]}"), tag.removeprefix("torch."), parts)
    raise ValueError("an unknown item")


def _join_for_torch(torch: Any, tag: str, parts: list[Any]) -> Any:
    match tag, parts:
        case "Size", _:
            return torch.Size(parts)
        case "device", [str(text)]:
            return torch.device(text)
        case "constant", [str(name)] if type(vars(torch).get(name)) in (
            torch.dtype,
            torch.layout,
            torch.qscheme,
        ):
            return getattr(torch, name)
        case "storage", [torch.Tensor() as data, None]:
            return data.untyped_storage()
        case "storage", [torch.Tensor() as data, dtype]:
            return torch.TypedStorage(wrap_storage=data.untyped_storage(), dtype=dtype, _internal=True)
        case "Parameter", [data, bool(grad)]:
            return torch.nn.Parameter(data, grad)
        case "nested", [bool(grad), dtype, *members]:
            return torch.nested.nested_tensor(members, dtype=dtype, requires_grad=grad)
        case "meta", [bool(grad), dtype, shape, strides]:
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta", requires_grad=grad)
        case "quantized", [dtype, shape, torch.Tensor() as numbers, scale, zero, axis]:
            if axis is None:
                tensor = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero, dtype=dtype)
            else:
                tensor = torch._empty_per_channel_affine_quantized(
                    shape, scales=scale, zero_points=zero, axis=axis, dtype=dtype
                )
            memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            memory[: numbers.nbytes] = numbers.reshape(-1).view(torch.uint8)
            return tensor
    raise ValueError("an unknown item")
