"""Outputs and gradients in a form small enough to keep, and how far two runs are apart."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from whynan.repair.magnitudes import SENTINEL, sample_rows
from whynan.repair.nested import floats_in, is_float

_KEPT_OUTPUTS = 2**23
_KEPT_GRADIENTS = 2**14
_PROBES = 2

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Gap:
    """A run's distance from float32: relative errors, and the mean KL divergence per row of any logits.

    `median_row` is the relative error of a typical row, which a few unstable tokens do not move.
    """

    output: float = 0.0
    kl: float | None = None
    gradient: float | None = None
    median_row: float = 0.0


def loss_of(result: Any) -> Tensor | None:
    """The result if it is a scalar, else its entry called "loss", else a tuple's first scalar."""
    if isinstance(result, Mapping):
        candidates = [result.get("loss")]
    elif hasattr(result, "loss"):
        candidates = [result.loss]
    else:
        candidates = list(result) if isinstance(result, (tuple, list)) else [result]
    return next((loss for loss in candidates if is_float(loss) and loss.numel() == 1 and loss.requires_grad), None)


def keep_outputs(result: Any) -> Tensors:
    kept = {}
    for name, tensor in floats_in(result):
        if tensor.numel():
            rows = max(_KEPT_OUTPUTS // (tensor.shape[-1] if tensor.ndim else 1), 1)
            kept[name] = sample_rows(tensor, rows).cpu()
    return kept


def backward(model: nn.Module, loss: Tensor, scale: float) -> Tensors:
    """Each parameter's gradient at this loss scale, unscaled. A large one is kept as a random projection."""
    sketches: Tensors = {}

    def keep(name: str, weight: Tensor) -> None:
        if weight.grad is not None:
            gradient, weight.grad = weight.grad.to_dense().float(), None
            if gradient.numel() > _KEPT_GRADIENTS and gradient.ndim > 1:
                gradient = gradient.flatten(1)
                gradient = gradient @ _probes(gradient.shape[1]).to(gradient.device)
            sketches[name] = gradient.flatten().cpu() / scale + sketches.get(name, 0.0)

    with ExitStack() as hooks, torch.autocast(loss.device.type, enabled=False):
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight.grad = None
                hooks.enter_context(weight.register_post_accumulate_grad_hook(functools.partial(keep, name)))
        (loss.float() * scale).sum().backward(retain_graph=True)
    return sketches


def all_finite(tensors: Tensors) -> bool:
    return all(math.isfinite(tensor.sum(dtype=torch.float64)) for tensor in tensors.values())


def relative_error(found: Tensor, expected: Tensor) -> float:
    """In the L2 norm, masked entries left out. A single number is compared to at least 1, as a loss may be near 0."""
    if found.shape != expected.shape:
        return math.inf
    counted = expected.abs() < SENTINEL
    difference = float(torch.linalg.vector_norm((found - expected).where(counted, 0), dtype=torch.float64))
    size = float(torch.linalg.vector_norm(expected.where(counted, 0), dtype=torch.float64))
    if not math.isfinite(difference):
        return math.inf
    return difference / (max(size, 1.0) if expected.numel() == 1 or not size else size)


def output_gap(found: Tensors, expected: Tensors) -> Gap:
    if found.keys() != expected.keys():
        return Gap(math.inf)
    divergences = [_divergence(found[name], expected[name]) for name in expected if name.endswith("logits")]
    error = max((relative_error(found[name], expected[name]) for name in expected), default=0.0)
    rows = (_median_row(found[name], expected[name]) for name in expected if math.isfinite(error))
    return Gap(error, max(divergences, default=None), median_row=max(rows, default=0.0))


def gradient_error(found: Tensors, expected: Tensors) -> float:
    """The error of the whole gradient or of the median parameter's, whichever is larger: Adam weighs all alike."""
    pairs = [(found.get(name, torch.zeros_like(tensor)), tensor) for name, tensor in expected.items()]
    if not pairs:
        return 0.0
    whole = relative_error(*(torch.cat(side) for side in zip(*pairs, strict=True)))
    return max(whole, statistics.median([relative_error(*pair) for pair in pairs if pair[1].any()] or [0.0]))


def _median_row(found: Tensor, expected: Tensor) -> float:
    counted = expected.abs() < SENTINEL
    errors = (found - expected).where(counted, 0).norm(dim=-1) / expected.where(counted, 0).norm(dim=-1)
    return float(errors.nanmedian().nan_to_num(0.0)) if expected.numel() > 1 else 0.0


def _divergence(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return math.inf
    truth, guess = expected.double().log_softmax(-1), found.double().log_softmax(-1)
    divergence = float((truth.exp() * (truth - guess)).where(truth > -SENTINEL, 0).sum(-1).mean())
    return max(divergence, 0.0) if math.isfinite(divergence) else math.inf


@functools.lru_cache(maxsize=32)
def _probes(width: int) -> Tensor:
    generator = torch.Generator().manual_seed(width)
    return torch.randn(width, _PROBES, generator=generator, device="cpu", dtype=torch.float32) / math.sqrt(_PROBES)
