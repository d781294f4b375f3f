"""Running a subject in half precision and judging it against float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch

from whynan.errors import InputError, WhynanError
from whynan.repair import comparing
from whynan.repair.boundaries import Boundaries
from whynan.repair.comparing import Gap, Tensors
from whynan.repair.graph import Graph
from whynan.repair.magnitudes import floor_log2
from whynan.repair.patch import FUSABLE, fused_attention
from whynan.repair.recorder import Recorder
from whynan.repair.subjects import AUTOCAST, STEP, Batches, Subject

Progress = Callable[[str], None]

# A float16 run passes if it is within the first gap, or no further off than bfloat16 is and within the second.
_CLOSE = Gap(output=4e-3, kl=1e-4, gradient=3e-2)
_FURTHEST = Gap(output=0.25, kl=0.1, gradient=math.inf)
_CLOSE_FOR_BFLOAT16 = Gap(output=0.1, kl=2e-2, gradient=0.5)
# Where the typical row is far better than bfloat16's, a few unstable tokens may be this many times worse.
_BAD_LUCK = Gap(output=3.0, kl=10.0, gradient=3.0)
_LOST = 0.5  # A gradient that rounding alone moves this far cannot be verified, and the report says so.
_LOWEST_SCALE = 2.0**-24


class NoPlanError(WhynanError):
    """No plan passed verification. The message gives the reason."""


class BrokenModelError(NoPlanError):
    """The model is not finite in float32 either."""


@dataclass
class Run:
    """What one pass gave. `crash` is the exception that ended it, if one did."""

    outputs: Tensors
    gradients: Tensors | None = None
    scale: float | None = None
    crash: str | None = None


@dataclass(frozen=True)
class Verdict:
    """`problem` says why the run fails, and is None if it passes."""

    batch: int
    mode: str
    gap: Gap
    problem: str | None = None
    scale: float | None = None
    in_backward: bool = False
    crashed: bool = False


class Bench:
    """Keeps each batch's float32 reference, and its bfloat16 run as the yardstick of what rounding alone costs.

    If the backward pass fails in float32, `backward_crash` says why and only outputs are compared.
    """

    def __init__(self, subject: Subject, dtype: torch.dtype, progress: Progress | None = None) -> None:
        self.subject, self.model, self.dtype = subject, subject.model, dtype
        self.say: Progress = progress or (lambda message: None)
        self.backward_crash: str | None = None
        self._references: dict[int, Run] = {}
        self._yardsticks: dict[tuple[int, str], Gap | None] = {}
        self._scales: dict[str, float] = {}

    def run(
        self, batch: int, mode: str, precision: torch.dtype, scale: float | None = None, by: Boundaries | None = None
    ) -> Run:
        """One pass. With a `scale` and a loss, also backward, at the first scale from there down that stays finite."""
        try:
            with self.subject.running(batch, mode, precision) as forward:
                with by.following() if by else nullcontext():
                    result = forward()
                run, loss = Run(comparing.keep_outputs(result)), comparing.loss_of(result)
                del result
                while scale and not self.backward_crash and loss is not None and math.isfinite(loss.detach()):
                    run.gradients, run.scale = comparing.backward(self.model, loss, scale), scale
                    done = precision != torch.float16 or by or scale <= _LOWEST_SCALE
                    scale = None if done or comparing.all_finite(run.gradients) else scale / 16
                return run
        except (torch.OutOfMemoryError, WhynanError):
            raise
        except Exception as error:
            return Run({}, crash=f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}")

    def reference(self, batch: int) -> Run:
        if batch not in self._references:
            self.say(f"running batch {batch + 1} of {self.subject.size} in float32")
            run = self.run(batch, self.subject.modes[0], torch.float32, 1.0)
            if run.crash:
                self.backward_crash, run = run.crash, self.run(batch, self.subject.modes[0], torch.float32)
            if run.crash:
                raise InputError(f"the model cannot run batch {batch} in float32: {run.crash}")
            if not run.outputs:
                raise InputError("the model returns no floating-point tensor to compare with float32")
            if any(output.isnan().any() or output.isposinf().any() for output in run.outputs.values()):
                raise BrokenModelError(f"the output for batch {batch} is not finite in float32 either")
            if not comparing.all_finite(run.gradients or {}):
                raise BrokenModelError(f"the gradients for batch {batch} are not finite in float32 either")
            self._references[batch] = run
        return self._references[batch]

    def record(self, batches: Iterable[int], modes: Sequence[str]) -> Graph:
        """Record in bfloat16, which has float32's range and shows which tensors would be half precision."""
        graph, batches = Graph(self.model, self.dtype), list(batches)
        for mode in modes:
            for batch in batches:
                self.reference(batch)
                self.say(f"recording batch {batch + 1} of {self.subject.size} ({mode})")
                # Gradients are alike in every mode, so one backward pass is enough.
                scale = 1.0 if mode == modes[-1] else None
                run = self.run(batch, mode, torch.bfloat16, scale, Recorder(graph, mode))
                if run.crash:
                    self._yardsticks[batch, mode] = None
                    self.run(batch, mode, torch.float32, scale, Recorder(graph, mode, (torch.float32,)))
                elif scale:
                    self._yardsticks[batch, mode] = self._gap(batch, run)
        if isinstance(self.subject, Batches):
            # Training may take other paths, and they constrain the scales too.
            self.subject.training = True
            try:
                with torch.no_grad():
                    self.run(batches[0], AUTOCAST, torch.float32, None, Recorder(graph, AUTOCAST, ()))
            finally:
                self.subject.training = False
        graph.close()
        return graph

    def runs_at_all(self, mode: str) -> str | None:
        """Why the model's code supports neither half-precision dtype in this mode, or None if it does."""
        return None if self._yardsticks.get((0, mode), True) else self.run(0, mode, self.dtype).crash

    def _yardstick(self, batch: int, mode: str) -> Gap | None:
        if (batch, mode) not in self._yardsticks:
            run = self.run(batch, mode, torch.bfloat16, 1.0)
            self._yardsticks[batch, mode] = None if run.crash else self._gap(batch, run)
        return self._yardsticks[batch, mode]

    def check(
        self, batch: int, mode: str, under: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> Verdict:
        """Run the target dtype `under` a candidate, which the reference and the yardstick never see, and judge it."""
        reference = self.reference(batch)
        self.say(f"checking batch {batch + 1} of {self.subject.size} ({mode})")
        with under():
            run = self.run(batch, mode, self.dtype, self.first_scale(batch, mode))
            fused_fails = self._fused_fails(batch, mode)
        verdict = self.judge(batch, mode, run)
        if fused_fails and not verdict.problem:
            problem = "the output is not finite on the fused path that torch's Transformer layers take for inference"
            return replace(verdict, problem=problem, gap=Gap(math.inf))
        if reference.gradients and run.scale and not verdict.problem:
            self._scales[mode] = run.scale
        return verdict

    def judge(self, batch: int, mode: str, run: Run) -> Verdict:
        if run.crash:
            return Verdict(batch, mode, Gap(math.inf), f"it raises {run.crash}", crashed=True)
        gap = self._gap(batch, run)
        verdict = Verdict(batch, mode, gap, scale=run.scale)
        if math.isinf(gap.output):
            return replace(verdict, problem="the output is not finite")
        if self._exceeds(batch, "kl", gap):
            return replace(verdict, problem=f"the output is finite but wrong (KL {gap.kl:.2g} from float32)")
        if self._exceeds(batch, "output", gap):
            return replace(verdict, problem=f"the output is finite but {gap.output:.1%} away from float32")
        if gap.gradient == math.inf:
            return replace(verdict, problem="the gradients are not finite at any loss scale", in_backward=True)
        if self._exceeds(batch, "gradient", gap):
            return replace(verdict, problem=f"the gradients are {gap.gradient:.1%} away from float32", in_backward=True)
        return verdict

    def _fused_fails(self, batch: int, mode: str) -> bool:
        """That path pads its output differently, so only a NaN counts."""
        if mode == STEP or not any(isinstance(module, FUSABLE) for module in self.model.modules()):
            return False
        with fused_attention(True), torch.no_grad():
            return any(output.isnan().any() for output in self.run(batch, mode, self.dtype).outputs.values())

    def _exceeds(self, batch: int, measure: str, found: Gap) -> bool:
        error = getattr(found, measure)
        if error is None or error <= getattr(_CLOSE if self.dtype == torch.float16 else _CLOSE_FOR_BFLOAT16, measure):
            return False
        if self.dtype != torch.float16 or error > getattr(_FURTHEST, measure):
            return True
        # One near-tie in a sharp softmax can decide an error, so every bfloat16 run at hand counts.
        for mode in (None, *self.subject.modes):
            gaps = [*self._yardsticks.values(), mode and self._yardstick(batch, mode)]
            errors = [getattr(gap, measure, None) or 0.0 for gap in gaps]
            allowed = max(filter(math.isfinite, errors), default=0.0)
            if found.median_row * 4 < max((gap.median_row for gap in gaps if gap), default=0.0):
                allowed *= getattr(_BAD_LUCK, measure)
            if error <= allowed or (measure == "gradient" and allowed > _LOST):
                return False
        return any(self._yardsticks.values()) or error > 8 * getattr(_CLOSE, measure)

    def first_scale(self, batch: int, mode: str) -> float:
        """A loss scale that puts the largest gradient near the top of float16, as a dynamic scaler would."""
        gradients = self.reference(batch).gradients
        if self.dtype != torch.float16 or not gradients:
            return 1.0
        peak = max(float(gradient.abs().max()) for gradient in gradients.values())
        return self._scales.get(mode) or min(2.0 ** floor_log2(2.0**13 / max(peak, 1e-20)), 2.0**23)

    def _gap(self, batch: int, run: Run) -> Gap:
        reference = self.reference(batch)
        gap = comparing.output_gap(run.outputs, reference.outputs)
        if run.gradients is None or reference.gradients is None:
            return gap
        return replace(gap, gradient=comparing.gradient_error(run.gradients, reference.gradients))
