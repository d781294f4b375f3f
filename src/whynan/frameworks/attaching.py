"""Chooses the adapters for a run. A framework's adapter is imported only once the program has imported it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from whynan.errors import InputError
from whynan.frameworks import pytorch
from whynan.guard.supervisor import Supervisor


def attach_all(supervisor: Supervisor) -> None:
    """For `run` and `trace`: every optimizer, in whichever framework turns up."""
    pytorch.attach(supervisor)


def attach_to(supervisor: Supervisor, model: nn.Module, optimizers: Sequence[Any], scaler: Any) -> None:
    """For `watch`: these optimizers alone."""
    if not optimizers:
        raise InputError("watch needs the optimizer too, unless it is given a DeepSpeed engine")
    pytorch.attach(supervisor, optimizers, scaler)
    for optimizer in optimizers:
        supervisor.harmless(supervisor.meet_optimizer, pytorch.innermost(optimizer))
