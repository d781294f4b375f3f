"""Scalars that are computed on the device as a step runs, and read together in one host synchronisation."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import torch

from whynan import internals
from whynan.numerics import HALF, floats, readable

_PLAIN = {torch.Tensor, torch.nn.Parameter}
_COMMON = (torch.float32, *HALF)
_SMALL = 1 << 15
_FLATTENED = 1 << 19


class Gauge:
    """A scalar whose `value` is known after the next `Gauges.read`."""

    __slots__ = ("value",)

    def __init__(self, value: float = 0.0) -> None:
        self.value = value

    @property
    def finite(self) -> bool:
        return math.isfinite(self.value)


class Gauges:
    """Call its methods inside `numerics.aside()`."""

    def __init__(self) -> None:
        self._scalars: list[torch.Tensor] = []
        self._gauges: list[Gauge] = []

    def __len__(self) -> int:
        return len(self._gauges)

    def of(self, scalar: float | torch.Tensor | None) -> Gauge:
        """`scalar` must not be written before it is read."""
        if not isinstance(scalar, torch.Tensor):
            return Gauge(scalar or 0.0)
        gauge = Gauge()
        self._scalars.append(scalar.reshape(()) if scalar.dim() else scalar)
        self._gauges.append(gauge)
        return gauge

    def norm(self, tensors: Sequence[torch.Tensor]) -> Gauge:
        """The norm of them all. It can overflow though every value is finite: confirm before you report."""
        return self.of(_norm(tensors))

    def read(self) -> None:
        if self._scalars:
            scalars, gauges, self._scalars, self._gauges = self._scalars, self._gauges, [], []
            for gauge, value in zip(gauges, _stack(scalars).tolist(), strict=True):
                gauge.value = value


def _stack(scalars: Sequence[torch.Tensor]) -> torch.Tensor:
    devices = {scalar.device for scalar in scalars}
    if len(devices) > 1:
        device = max(devices, key=lambda device: device.type != "cpu")
        scalars = [scalar.to(device, non_blocking=True) for scalar in scalars]
    return torch.stack(list(scalars))


def _norm(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    if not tensors:
        return None
    if _PLAIN.issuperset(map(type, tensors)) and tensors[0].dtype in _COMMON:
        with suppress(RuntimeError, NotImplementedError):  # sparse or float8 tensors, or several devices
            norm = _norm_of_alike(tensors)
            if norm.dtype == torch.float32 and not norm.is_meta:
                return norm
    groups = defaultdict(list)
    for values in map(floats, tensors):
        if values is not None:
            values = readable(values)
            groups[values.dtype, values.device].append(values)
    return torch.linalg.vector_norm(_stack([_norm_of_alike(group) for group in groups.values()])) if groups else None


def _norm_of_alike(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    first = tensors[0]
    if not first.is_cpu:
        wide = torch.float32 if first.dtype in HALF else None
        norms = internals.foreach_norm(list(tensors), 2, dtype=wide)
        return torch.linalg.vector_norm(torch.stack(list(norms)))  # type: ignore[no-any-return]
    # On a CPU a foreach op is a loop with a fixed cost per tensor, and a dot product is the quickest pass.
    squares, small, size = [], [], 0
    for tensor in tensors:
        count = tensor.numel()
        if count > _SMALL:
            squares.append(_sum_of_squares(tensor))
            continue
        small.append(tensor)
        size += count
        if size > _FLATTENED:
            squares.append(_sum_of_squares(internals.flatten_tensors(small)))
            small, size = [], 0
    if small:
        squares.append(_sum_of_squares(internals.flatten_tensors(small)))
    return (squares[0] if len(squares) == 1 else torch.stack(squares).sum()).sqrt()


def _sum_of_squares(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor if tensor.dim() == 1 else tensor.reshape(-1)
    if flat.dtype not in HALF:
        return flat.dot(flat)
    return torch.stack([_sum_of_squares(part.float()) for part in flat.split(_FLATTENED)]).sum()
