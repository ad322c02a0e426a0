"""A server's parameters and their optimizer. No I/O happens here."""

import copy
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy

from asyncluster import _checks, _tensors
from asyncluster.paramserver import _named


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
        self._means: dict[str, Any] = {}  # kept from step to step, as fresh memory is slow
        try:
            self._make_optimizer(make_optimizer, _as_parameter)
        except TypeError as error:
            # Only by trying can we tell that the optimizer for some arrays is one of torch's.
            if (
                "torch" not in sys.modules
                or "Tensor" not in str(error)
                or all(map(_named.is_tensor, given.values()))
            ):
                raise
            self._make_optimizer(make_optimizer, lambda value: _as_parameter(_as_tensor(value)))

    def _make_optimizer(self, make: Callable[[list[Any]], Any], convert: Callable[[Any], Any]) -> None:
        self._trained = {name: convert(value) for name, value in self.values.items()}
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

    def step(self, sends: Sequence[Mapping[str, Any]]) -> None:
        """Step on the mean. A missing gradient counts as zero; if all are missing, ``grad`` is None."""
        with self.lock:
            try:
                for name, parameter in self._trained.items():
                    if gradients := [send[name] for send in sends if name in send]:
                        parameter.grad = self._mean(name, gradients, len(sends))
                self.optimizer.step()
                self.steps += 1
            finally:
                for parameter in self._trained.values():
                    parameter.grad = None

    def _mean(self, name: str, gradients: list[Any], count: int) -> Any:
        parameter = self._trained[name]
        if not _named.is_tensor(parameter):
            if name not in self._means:
                self._means[name] = numpy.empty(parameter.shape, parameter.dtype)
            mean = numpy.multiply(gradients[0], 1 / count, out=self._means[name])
            for gradient in gradients[1:]:
                mean += gradient * (1 / count)
            return mean
        import torch

        gradients = [_as_tensor(gradient).to(parameter.device) for gradient in gradients]
        gradients.sort(key=lambda gradient: gradient.is_sparse)  # a dense one cannot be added to a sparse
        if gradients[0].is_sparse:
            return sum(gradients[1:], gradients[0]) / count
        if name not in self._means:
            self._means[name] = torch.empty_like(parameter)
        # Each is divided before it is added, since the sum could overflow in half precision.
        mean = torch.mul(gradients[0], 1 / count, out=self._means[name])
        for gradient in gradients[1:]:
            mean.add_(gradient, alpha=1 / count)
        return mean

    def snapshot(self) -> dict[str, Any]:
        with self.lock:
            return {name: _copy(value) for name, value in self.values.items()}

    def state_dict(self) -> dict[str, Any]:
        with self.lock:
            state = self.optimizer.state_dict() if hasattr(self.optimizer, "state_dict") else None
            return {"params": self.snapshot(), "optimizer": copy.deepcopy(state), "steps": self.steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _named.check_names(["params", "optimizer", "steps"], state, "the state")
        params, steps = state["params"], _checks.count("steps", state["steps"], 0)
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
        if _named.is_tensor(value) and not _tensors.is_dense(value):
            raise TypeError(f"the parameter {name!r} must be a dense tensor")
        if _named.is_tensor(value) and value.numel():
            first = seen.setdefault(_tensors.tie_key(value), name)
            if first != name:
                raise ValueError(
                    f"{first!r} and {name!r} are tied, and would be trained apart; "
                    "pass only one of them, as model.named_parameters() does"
                )


def _copy(value: Any) -> Any:
    return value.detach().contiguous().clone() if _named.is_tensor(value) else numpy.array(value, order="C")


def _as_tensor(value: Any) -> Any:
    if _named.is_tensor(value):
        return value
    import torch

    return torch.from_numpy(numpy.asarray(value))


def _as_parameter(value: Any) -> Any:
    """Return what the optimizer is given: the same memory, with a ``grad``."""
    if _named.is_tensor(value):
        return value.detach().requires_grad_(value.is_floating_point() or value.is_complex())
    return value.view(_Parameter)
