"""Running a model in a chosen precision without changing it."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from whynan import internals
from whynan.emulation import emulate
from whynan.errors import InputError
from whynan.repair.nested import is_float, map_floats
from whynan.repair.patch import fused_attention
from whynan.tracing.names import unwrapped

# The ways in which a model meets half precision: under autocast, with every weight cast, as `from_pretrained` casts
# it (some weights stay float32), and however a failing training step did.
AUTOCAST, HALF, STOCK, STEP = "autocast", "half", "stock", "step"
MODES = (AUTOCAST, HALF)
_WORDS = {AUTOCAST: "under autocast", HALF: "with every weight in half precision", STEP: "in this step"}
_MOST_BATCHES = 16
_KEEP_THEIR_MODE = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.RNNBase)

Forward = Callable[[], Any]
Step = Callable[[torch.dtype | None], Tensor]


class Subject(Protocol):
    """A model with `size` batches, and the `modes` in which it meets half precision."""

    model: nn.Module
    size: int
    modes: tuple[str, ...]

    def running(self, batch: int, mode: str, precision: torch.dtype) -> AbstractContextManager[Forward]:
        """Yield the forward pass. Its backward pass may run until the block ends."""

    def inputs(self, batch: int) -> Any:
        """The batch as the user gave it, or None if that is not known."""


class Batches:
    """A model and inputs for it. Dropout is off, except while `training` is set.

    In the mode STOCK, the parameters named in `kept` stay float32.
    """

    def __init__(self, model: nn.Module, batches: Iterable[Any], mode: str | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
        if mode is not None and mode not in MODES:
            raise InputError(f"mode must be 'autocast' or 'half', not {mode!r}")
        while isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)) or _is_compiled(model):
            model = next(model.children())
        if any(nn.parameter.is_lazy(weight) or weight.is_meta or _is_sharded(weight) for weight in model.parameters()):
            raise InputError(
                "the model's weights are sharded or not loaded: pass the whole model, before it is wrapped"
            )
        if isinstance(batches, (Tensor, Mapping)):
            batches = [batches]
        if isinstance(batches, str) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
            raise InputError(f"batches must be a list or another iterable, not a {type(batches).__name__}")
        with _seeded(model, None):
            self.batches = list(itertools.islice(batches, _MOST_BATCHES))
        if not self.batches:
            raise InputError("there are no batches: pass at least one, and two or more to verify on unseen data")
        for batch in self.batches:
            if not isinstance(batch, (Mapping, tuple, list, Tensor)):
                raise InputError(f"a batch must be a mapping, a tuple or a tensor, not a {type(batch).__name__}")
        self.model, self.size = model, len(self.batches)
        self.modes: tuple[str, ...] = (mode,) if mode else MODES
        self.training = False
        self.kept: frozenset[str] = frozenset()

    def inputs(self, batch: int) -> Any:
        return self.batches[batch]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return itertools.chain(self.model.named_parameters(), self.model.named_buffers())

    @contextmanager
    def running(self, batch: int, mode: str, precision: torch.dtype) -> Iterator[Forward]:
        stored = torch.float32 if mode == AUTOCAST else precision
        kept = self.kept if mode == STOCK else ()
        device = device_of(self.model)
        given = self.batches[batch]
        given = dict(given) if isinstance(given, Mapping) else given
        given = internals.tree_map(lambda leaf: leaf.to(device, copy=True) if isinstance(leaf, Tensor) else leaf, given)
        given = map_floats(lambda tensor: _cast_input(tensor.detach(), stored), given)

        def forward() -> Any:
            with torch.autocast(device.type, None if precision == stored else precision, enabled=precision != stored):
                if isinstance(given, dict):
                    return self.model(**given)
                return self.model(given) if isinstance(given, Tensor) else self.model(*given)

        def cast(name: str, tensor: Tensor) -> Tensor:
            return tensor.to(torch.float32 if name in kept else stored)

        with stand_ins(self.model, cast), _in_mode(self.model, self.training), _seeded(self.model, batch):
            yield forward


class FailingStep:
    """One step of a training run, which the caller knows how to rerun."""

    size = 1

    def __init__(self, model: nn.Module, step: Step, dtype: torch.dtype) -> None:
        self.model, self._step, self._dtype = unwrapped(model), step, dtype
        self.modes: tuple[str, ...] = (STEP,)

    def inputs(self, batch: int) -> None:
        return None

    @contextmanager
    def running(self, batch: int, mode: str, precision: torch.dtype) -> Iterator[Forward]:
        def forward() -> Any:
            outputs: list[Any] = []
            with self.model.register_forward_hook(lambda module, args, result: outputs.append(result)):
                loss = self._step(None if precision == self._dtype else precision)
            return {"loss": loss, "output": outputs}

        yield forward


def in_words(mode: str) -> str:
    return _WORDS[mode]


def device_of(model: nn.Module) -> torch.device:
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.get_default_device() if first is None else first.device


@contextmanager
def laboratory() -> Iterator[None]:
    """Fast half-precision matmuls, gradients on, and nothing compiled or fused that would hide a module."""
    with emulate(), torch.inference_mode(False), torch.enable_grad(), internals.eager(), fused_attention(False):
        yield


@contextmanager
def stand_ins(model: nn.Module, change: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """Replace each floating-point parameter and buffer by `change(name, tensor)`. Tied ones stay tied."""
    made: dict[int, Tensor] = {}
    originals = []
    try:
        for prefix, module in model.named_modules():
            for table in (internals.own_parameters(module), internals.own_buffers(module)):
                originals.append((table, dict(table)))
                for key, tensor in table.items():
                    if tensor is not None and id(tensor) not in made:
                        new = tensor.detach()
                        new = change(f"{prefix}.{key}".lstrip("."), new) if is_float(new) else new
                        is_weight = isinstance(tensor, nn.Parameter)
                        made[id(tensor)] = nn.Parameter(new, tensor.requires_grad) if is_weight else new.clone()
                    table[key] = made.get(id(tensor))
        yield
    finally:
        for table, contents in originals:
            table.clear()
            table.update(contents)


def _cast_input(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask built from its dtype's minimum is rebuilt from the new one's."""
    return tensor.to(dtype).masked_fill(tensor == torch.finfo(tensor.dtype).min, torch.finfo(dtype).min)


def _is_compiled(model: nn.Module) -> bool:
    return "_orig_mod" in internals.children(model)


def _is_sharded(weight: Tensor) -> bool:
    return hasattr(weight, "ds_shape") or internals.is_distributed(weight)


@contextmanager
def _in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Afterwards every attribute is put back, also a tensor that the model cached in the wrong dtype."""
    states = [vars(module) for module in model.modules()]
    tables = [*states, *(table for state in states for table in state.values() if type(table) in (dict, OrderedDict))]
    contents = [dict(table) for table in tables]
    try:
        for module in model.modules():
            module.training = training or (module.training and isinstance(module, _KEEP_THEIR_MODE))
        yield
    finally:
        for table, before in zip(tables, contents, strict=True):
            table.clear()
            table.update(before)


@contextmanager
def _seeded(model: nn.Module, seed: int | None) -> Iterator[None]:
    """Draw the same random numbers in every run of a batch, and none of the user's."""
    device = device_of(model)
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        if seed is not None:
            torch.set_rng_state(torch.Generator().manual_seed(seed).get_state())
            if device.type != "cpu":
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
        yield
