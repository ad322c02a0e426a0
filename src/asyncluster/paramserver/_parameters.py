"""A server's parameters and their optimizer. No I/O happens here."""

import copy
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy

from asyncluster._runtime import checks
from asyncluster._serialization import tensors
from asyncluster.paramserver import _named
from asyncluster.paramserver._packing import Packing

Gradients = Any  # a dict by name, or the bytes of packed ones


class _Parameter(numpy.ndarray[Any, Any]):
    """An array with a ``grad``, so that an optimizer for arrays is written like one for tensors."""

    grad: Any = None


class Parameters:
    """The methods take ``lock``, so that other threads never see half a step."""

    def __init__(self, params: _named.Named, make_optimizer: Callable[[list[Any]], Any]) -> None:
        given = _named.as_dict("params", params)
        if not given:
            raise ValueError("params is empty; pass a dict of arrays or tensors by name")
        if not callable(make_optimizer):
            raise TypeError(
                "optimizer must be a function that makes one from a list of parameters, as in "
                f"`lambda ps: torch.optim.SGD(ps, lr=0.1)`, not {type(make_optimizer).__name__}"
            )
        self.specs = {name: _named.spec_of(name, value) for name, value in given.items()}
        _refuse_ties(given)
        self.lock = threading.RLock()
        self.steps = 0
        self.values = {name: _copy(value) for name, value in given.items()}
        self.packing = Packing(self.specs)
        self._means: dict[str | None, Any] = {}  # kept, as fresh memory is slow; None has the packed one
        self._views: dict[str, Any] = {}  # of the packed mean
        has_tensors = any(map(_named.is_tensor, given.values()))
        try:
            self._make_optimizer(make_optimizer, _as_tensor_parameter if has_tensors else _as_array_parameter)
        except TypeError as error:
            # Only by trying can we tell that the optimizer for some arrays is one of torch's.
            if has_tensors or "torch" not in sys.modules or "Tensor" not in str(error):
                raise
            self._make_optimizer(make_optimizer, _as_tensor_parameter)

    def _make_optimizer(self, make: Callable[[list[Any]], Any], convert: Callable[[Any], Any]) -> None:
        """``convert`` gives what the optimizer trains: the same memory as a value, with a ``grad``."""
        self._trained = {name: convert(value) for name, value in self.values.items()}
        self._memory = {name: p.detach() for name, p in self._trained.items() if _named.is_tensor(p)}
        self._on_cpu = all(memory.is_cpu for memory in self._memory.values())
        self.optimizer = make(list(self._trained.values()))
        if not callable(getattr(self.optimizer, "step", None)):
            raise TypeError(f"optimizer must return an object with a step() method, not {self.optimizer!r}")
        ours = set(map(id, self._trained.values()))
        for group in getattr(self.optimizer, "param_groups", ()):
            if not ours.issuperset(map(id, group["params"])):
                raise ValueError(
                    "the optimizer holds tensors that are not the server's, which trains copies; "
                    "make it from the list that it is given, which is in the order of params"
                )

    def step(self, sends: Sequence[Gradients]) -> None:
        """Step on the mean. A missing gradient counts as zero; if all are missing, ``grad`` is None."""
        with self.lock:
            try:
                for name, mean in self._average(sends).items():
                    parameter = self._trained[name]
                    parameter.grad = mean if self._on_cpu else _like(parameter, mean)
                self.optimizer.step()
                self.steps += 1
            finally:
                for parameter in self._trained.values():
                    parameter.grad = None
                for name, memory in self._memory.items():
                    if not (parameter := self._trained[name]).is_set_to(memory):
                        # The optimizer has assigned to `data`, but replies come from the first memory.
                        parameter.data = memory.copy_(parameter.detach())

    def _average(self, sends: Sequence[Gradients]) -> dict[str, Any]:
        flats = [self._flat(send) for send in sends if not isinstance(send, dict)]
        if len(flats) == len(sends) > 1:
            mean = self._mean(None, flats, len(sends))
            self._views = self._views or self.packing.unpack(mean)
            # Fresh objects, in case the optimizer assigns to their `data`.
            return {name: view.detach() if self._memory else view for name, view in self._views.items()}
        named = [*(send for send in sends if isinstance(send, dict)), *map(self.packing.unpack, flats)]
        means = {}
        for name, parameter in self._trained.items():
            if gradients := [_like(parameter, send[name]) for send in named if name in send]:
                means[name] = self._mean(name, gradients, len(sends))
        return means

    def _flat(self, data: Any) -> Any:
        dtype = self.packing.dtype
        return tensors.join_tensor(dtype, (-1,), data) if self._memory else numpy.frombuffer(data, dtype)

    def _mean(self, key: str | None, gradients: list[Any], count: int) -> Any:
        """A running mean reads each gradient once, and has no sum to overflow in half precision."""
        mean = gradients[0]
        if not _named.is_tensor(mean):
            lerp, empty_like = _lerp_arrays, numpy.empty_like
        elif any(gradient.is_sparse for gradient in gradients):
            gradients.sort(key=lambda gradient: gradient.is_sparse)  # dense + sparse works, not the reverse
            return sum(gradients[1:], gradients[0]) / count
        else:
            lerp, empty_like = sys.modules["torch"].lerp, sys.modules["torch"].empty_like
        if len(gradients) > 1 and key not in self._means:
            self._means[key] = empty_like(mean)
        for number, gradient in enumerate(gradients[1:], 2):
            mean = lerp(mean, gradient, 1 / number, out=self._means[key])
        return mean if len(gradients) == count else mean * (len(gradients) / count)

    def snapshot(self) -> dict[str, Any]:
        with self.lock:
            return {name: _copy(value) for name, value in self.values.items()}

    def state_dict(self) -> dict[str, Any]:
        with self.lock:
            state = self.optimizer.state_dict() if hasattr(self.optimizer, "state_dict") else None
            return {"params": self.snapshot(), "optimizer": copy.deepcopy(state), "steps": self.steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _named.check_names(["params", "optimizer", "steps"], state, "the state")
        params, steps = state["params"], checks.count("steps", state["steps"], 0)
        _named.check_names(params, self.specs, "the server")
        _named.check_names(self.specs, params, "the state")
        for name, value in params.items():
            if (spec := _named.spec_of(name, value))[1:] != self.specs[name][1:]:
                raise ValueError(f"{name!r} is {spec[1:]} in the state, but {self.specs[name][1:]} here")
        with self.lock:
            if state["optimizer"] is not None:  # first, as it may yet refuse
                self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
            for name, value in params.items():
                if _named.is_tensor(own := self.values[name]):
                    own.copy_(_as_tensor(value).detach())
                else:
                    own[...] = value.numpy(force=True) if _named.is_tensor(value) else value
            self.steps = steps


def _refuse_ties(given: dict[str, Any]) -> None:
    seen: dict[object, str] = {}
    for name, value in given.items():
        if _named.is_tensor(value) and not tensors.is_dense(value):
            raise TypeError(f"the parameter {name!r} must be a dense tensor")
        if _named.is_tensor(value) and (key := tensors.tie_key(value)):
            first = seen.setdefault(key, name)
            if first != name:
                raise ValueError(
                    f"{first!r} and {name!r} are tied, and would be trained apart; "
                    "pass only one of them, as model.named_parameters() does"
                )


def _lerp_arrays(start: Any, end: Any, weight: float, *, out: Any) -> Any:
    numpy.multiply(start, 1 - weight, out=out)
    out += end * weight
    return out


def _copy(value: Any) -> Any:
    return value.detach().contiguous().clone() if _named.is_tensor(value) else numpy.array(value, order="C")


def _as_tensor(value: Any) -> Any:
    if _named.is_tensor(value):
        return value
    import torch

    return torch.from_numpy(numpy.asarray(value))


def _like(parameter: Any, gradient: Any) -> Any:
    return _as_tensor(gradient).to(parameter.device) if _named.is_tensor(parameter) else gradient


def _as_tensor_parameter(value: Any) -> Any:
    tensor = _as_tensor(value).detach()
    return tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())


def _as_array_parameter(value: Any) -> Any:
    return value.view(_Parameter)
