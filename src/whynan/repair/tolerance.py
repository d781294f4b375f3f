"""How far from float32 a half-precision run may be."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Literal

import torch

from whynan.repair.comparing import Gap

Measure = Literal["output", "kl", "gradient"]

_CLOSE = {
    torch.float16: Gap(output=4e-3, kl=1e-4, gradient=3e-2),
    torch.bfloat16: Gap(output=0.1, kl=2e-2, gradient=0.5),
}
_NEVER_BEYOND = Gap(output=0.25, kl=0.1, gradient=math.inf)
_UNVERIFIABLE_GRADIENT = 0.5
_EXTRA_BITS = 3  # of float16 over bfloat16


def is_close(gap: Gap, measure: Measure, dtype: torch.dtype) -> bool:
    """Whether the error is no more than rounding costs an ordinary model."""
    error = getattr(gap, measure)
    return error is None or bool(error <= getattr(_CLOSE[dtype], measure))


def is_rounding(gap: Gap, measure: Measure, yardsticks: Iterable[Gap | None]) -> bool:
    """Whether a float16 run that is not close is still no further off than the model is in bfloat16.

    Nothing overflows in bfloat16, so its error is what rounding alone does to this model. One near-tie in a sharp
    softmax can decide that error, so any of the `yardsticks` will do. They are None where bfloat16 cannot run, and are
    read only as far as needed.
    """
    error, has_yardstick = getattr(gap, measure), False
    if error > getattr(_NEVER_BEYOND, measure):
        return False
    for yardstick in filter(None, yardsticks):
        has_yardstick, allowed = True, getattr(yardstick, measure) or 0.0
        # A gradient that rounding alone moves this far cannot be verified, and the report says so.
        unverifiable = measure == "gradient" and allowed > _UNVERIFIABLE_GRADIENT
        if math.isfinite(allowed) and (error <= allowed or unverifiable):
            return True
    return not has_yardstick and bool(error <= getattr(_CLOSE[torch.float16], measure) * 2**_EXTRA_BITS)
