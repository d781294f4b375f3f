"""Early warnings: a module near its dtype's limit, a loss or gradient that runs away, updates that change nothing."""

from __future__ import annotations

import math
import statistics
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from whynan import internals
from whynan.diagnosis.rules.divergence import growth
from whynan.findings import Finding, Fix, LayerRange
from whynan.findings.phrases import figure
from whynan.guard.gauges import Gauge, Gauges
from whynan.guard.ledger import Point
from whynan.guard.update import Update, setting_of
from whynan.numerics import ORDINARY, dtype_name, floats, tensors_in
from whynan.tracing.names import Names

EVERY = 100
_WATCHED_FROM = 1 / 64  # of the limit: from here a growing module is sampled more often
_HORIZON = 1000
_SAMPLED_TENSORS, _SAMPLED_VALUES = 16, 1024
_FIRST_UPDATE_SAMPLE = 8  # before this, a warm-up's learning rate may be as small as it likes


@dataclass
class _Level:
    step: int
    peak: float
    dtype: torch.dtype

    @property
    def share(self) -> float:
        return self.peak / torch.finfo(self.dtype).max


class Peaks:
    """Samples each module's output at steps 0, 1, 2, 4, 8 and so on, then every hundred, and sooner if it must."""

    def __init__(self, gauges: Gauges) -> None:
        self._gauges = gauges
        self._due = self._seen = 0
        self._pending: list[tuple[weakref.ref[nn.Module], torch.dtype, Gauge, Gauge]] = []
        self._levels: weakref.WeakKeyDictionary[nn.Module, _Level] = weakref.WeakKeyDictionary()
        self._warned: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @property
    def due(self) -> bool:
        return self._seen >= self._due and len(self._pending) < 50_000

    def sample(self, module: nn.Module, output: Any) -> None:
        values = floats(next((tensor for tensor in tensors_in(output) if tensor.is_floating_point()), None))
        if values is not None and values.dtype in ORDINARY:
            low, high = torch.aminmax(values)
            self._pending.append((weakref.ref(module), values.dtype, self._gauges.of(low), self._gauges.of(high)))

    def review(self, step: int, names: Callable[[], Names]) -> Finding | None:
        """Call once a step, after the gauges are read. Warns of the module closest to its limit, once."""
        self._seen += 1
        if not self._pending:
            return None
        levels: dict[nn.Module, _Level] = {}
        for reference, dtype, low, high in self._pending:
            # A mask sits at the very bottom of the range, on purpose.
            peak = max(high.value, -low.value if low.value > 0.9 * torch.finfo(dtype).min else 0.0)
            module = reference()
            if module is not None and math.isfinite(peak) and (module not in levels or peak > levels[module].peak):
                levels[module] = _Level(step, peak, dtype)
        self._pending = []
        wait, threats = min(max(self._seen - 1, 1), EVERY), []
        for module, level in levels.items():
            left = _steps_left(self._levels.get(module), level)
            if left is not None and level.share > _WATCHED_FROM:
                wait = min(wait, max(left // 4, 1))
            if level.share > 0.5 or (left is not None and left < min(_HORIZON, 4 * self._seen) and level.share > 1 / 8):
                threats.append((module, level, left))
        self._levels.update(levels)
        self._due = self._seen - 1 + wait
        if not threats:
            return None
        module, level, left = max(threats, key=lambda threat: threat[1].share)
        if module in self._warned:
            return None
        self._warned.add(module)
        return _near_limit(names().module(module), level, left)

    def forget(self) -> None:
        """Drop this step's samples: it failed, and its own finding says more."""
        self._pending = []

    def ranges(self, names: Names) -> list[LayerRange]:
        named = ((names.module(module), level) for module, level in self._levels.items())
        return [LayerRange(name, dtype_name(level.dtype), level.peak) for name, level in named if name]


def _steps_left(earlier: _Level | None, now: _Level) -> int | None:
    """Until the limit, at the rate of growth since the last sample."""
    if earlier is None or now.step <= earlier.step or not 0 < earlier.peak < now.peak:
        return None
    rate = math.log(now.peak / earlier.peak) / (now.step - earlier.step)
    return max(round(-math.log(now.share) / rate), 1)


def _near_limit(name: str | None, level: _Level, left: int | None) -> Finding:
    dtype = dtype_name(level.dtype)
    trend = f" At its recent growth it overflows in about {left:,} step{'s' * (left > 1)}." if left else ""
    return Finding(
        "warning",
        "overflow",
        f"Its output peaks at {figure(level.peak)}, which is {level.share:.0%} of the limit of {dtype}.{trend}",
        phase="forward",
        step=level.step,
        module=name,
        dtype=dtype,
        evidence={"sign": "peak", "peak": level.peak, "limit": torch.finfo(level.dtype).max, "steps_left": left},
        fixes=[Fix('Apply a plan from whynan.fix now, watch with on_failure="repair", or train in bfloat16.')],
    )


def runaways(points: Sequence[Point]) -> Iterator[Finding]:
    """A loss or a gradient norm that has grown, and stayed up, over the latest steps."""
    for sign, field, factor in (("loss", "loss", 10), ("gradient norm", "grad_norm", 100)):
        first, last = getattr(points[0], field), getattr(points[-1], field)
        if last is None or not abs(last) > factor * abs(first if first and math.isfinite(first) else 0.0):
            continue
        values = [value for point in points if (value := getattr(point, field)) and math.isfinite(value)]
        grown = growth(values)
        if len(grown) > 2 and min(map(abs, values[-3:])) > factor * max(abs(grown[0]), abs(values[0])):
            yield Finding(
                "warning",
                "divergence",
                f"The {sign} has grown from {figure(grown[0])} to {figure(grown[-1])} in {len(grown) - 1} steps.",
                step=points[-1].step,
                evidence={"sign": sign, "values": grown[-20:]},
                fixes=[
                    Fix("Lower the learning rate or clip gradients, and keep the last checkpoint from before this.")
                ],
            )


class Movement:
    """Compares a sample of the weights across an update."""

    def __init__(self, gauges: Gauges) -> None:
        self._gauges = gauges
        self._before: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._pending: tuple[Gauge, Gauge, float | None] | None = None
        self._ready: tuple[Gauge, Gauge, float | None] | None = None
        self._still = 0

    def before(self, update: Update, applied: int) -> None:
        due = applied >= _FIRST_UPDATE_SAMPLE and (
            applied % EVERY == 0 or (applied < EVERY and applied.bit_count() == 1)
        )
        weights = update.weights if due and setting_of(update.optimizer, "lr") else ()
        picked = (floats(weight) for weight in weights[:: len(weights) // _SAMPLED_TENSORS + 1])
        views = [values.view(-1) for values in picked if values is not None and values.is_contiguous()]
        views = [view[:: len(view) // _SAMPLED_VALUES | 1] for view in views if view.device == views[0].device]
        self._before = [(view, view.clone()) for view in views]

    def after(self, update: Update) -> None:
        if self._before:
            now, before = (
                internals.flatten_tensors([t.float() for t in part]) for part in zip(*self._before, strict=True)
            )
            changed = ((now != before) & (before.abs() > 1e-4)).sum() / (before.abs() > 1e-4).sum()
            relative = (now - before).norm() / before.norm()
            self._pending = self._gauges.of(changed), self._gauges.of(relative), setting_of(update.optimizer, "lr")
            self._before = []

    def review(self, points: Sequence[Point]) -> Finding | None:
        """Call once a step. A measurement is read with the step after it."""
        ready, self._ready, self._pending = self._ready, self._pending, None
        if ready is None:
            return None
        changed, relative, rate = ready
        self._still = self._still + 1 if changed.value < 0.02 or relative.value < 1e-7 else 0
        losses = [point.loss for point in points if point.loss is not None]
        improved = len(losses) > 5 and statistics.median(losses[-3:]) < 0.7 * min(losses[:3])
        if self._still != 2 or improved or not points or not points[-1].grad_norm:
            return None
        return Finding(
            "warning",
            "no_learning",
            f"An update moves the weights by {relative.value:.1e} of their size and changes {changed.value:.0%} of "
            f"them at all (learning rate {figure(rate)}). Smaller changes than the dtype's spacing are rounded away.",
            phase="optimizer",
            step=points[-1].step,
            evidence={"sign": "updates", "relative_update": relative.value, "changed": changed.value},
            fixes=[Fix("Check the learning rate and the optimizer's eps, and keep the trained weights in float32.")],
        )


def half_state(optimizer: Any) -> Finding | None:
    """A warning for an optimizer that keeps running averages in its weights' half precision."""
    groups = getattr(optimizer, "param_groups", ())
    dtypes = {p.dtype for group in groups for p in group["params"] if "eps" in group or group.get("momentum")}
    dtype = next((dtype for dtype in (torch.float16, torch.bfloat16) if dtype in dtypes), None)
    if dtype is None:
        return None
    risk = "squared gradients and eps underflow to 0" if dtype == torch.float16 else "small updates are rounded away"
    return Finding(
        "warning",
        "half_optimizer",
        f"{type(optimizer).__name__} trains {dtype_name(dtype)} weights and keeps its averages in that dtype: {risk}.",
        phase="optimizer",
        dtype=dtype_name(dtype),
        evidence={"sign": "state"},
        fixes=[Fix("Keep the trainable weights in float32 and get half precision from torch.autocast.")],
    )
