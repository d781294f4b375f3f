"""The check before each update: one host synchronisation and, among ranks, one small collective."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from whynan.diagnosis.case import Harm, is_routine
from whynan.diagnosis.explain import Diagnosis, first_accident
from whynan.findings import Finding
from whynan.guard import symptoms
from whynan.guard.context import Context
from whynan.guard.inquiry import Inquiry
from whynan.guard.ledger import Point
from whynan.guard.overflows import Overflows
from whynan.guard.ranks import STEP_PATIENCE
from whynan.guard.state import StateChecks
from whynan.guard.step import Outcome
from whynan.guard.update import UNSCALED, Update
from whynan.numerics import aside, census, is_finite
from whynan.tracing.sites import Site
from whynan.tracing.trail import blame_order

_ROUTINE, _BLIND, _SUSPECT = 1, 2, 3  # how an overflow that the framework will skip looks to the live tracer
_TRUSTED_REPEATS, _REPEATS_PER_REPLAY = 3, 10


@dataclass
class Decision:
    outcome: Outcome
    finding: Finding | None = None
    trace_next_steps: bool = False


@dataclass
class _Signs:
    """What this rank sees. `overflow` is set instead of `harm` for gradients that the framework will skip."""

    harm: Harm | None = None
    found: Diagnosis | None = None
    spoiled: bool = False
    overflow: int = 0
    bad_gradient: Harm | None = None
    values: torch.Tensor | None = None


class Checkup:
    def __init__(self, context: Context, state: StateChecks) -> None:
        self._context, self._state = context, state
        self._overflows = Overflows()
        self._last: tuple[Finding, bool] | None = None
        self._repeats = 0

    def before(self, update: Update) -> Decision:
        context, step = self._context, self._context.step
        manual = update.optimizer is None  # the program may yet mend or drop a bad gradient
        if update.scaling is not UNSCALED:
            step.scaling = update.scaling
        with aside():
            norm = context.gauges.norm(update.gradients)
            buffers = context.gauges.norm(context.inventory.to_check(context.inventory.changed_buffers()))
            scale = context.gauges.of(step.scaling.scale)
            flags = [context.gauges.of(flag) for flag in update.overflow_flags]
            context.gauges.read()
        bad_gradient = None if norm.finite or context.ruined else self._bad_gradient(update)
        overflowed = not norm.finite if context.ruined else bad_gradient is not None
        skips = any(flag.value for flag in flags) if flags else update.skips_overflow and overflowed
        signs = _Signs() if context.ruined else self._signs(update, bad_gradient, buffers.finite, skips or manual)

        urgent = bool(signs.found or signs.harm)
        urgent, spoiled, overflow, bad_loss, skips = context.ranks.highest(
            urgent, signs.spoiled, signs.overflow, step.bad_loss is not None, skips, patience=STEP_PATIENCE
        )
        decision = Decision(Outcome(self._point(update, norm.value, scale.value), not skips, bool(bad_loss)))
        self._overflows.note(scale.value, bool(overflow) and not urgent)
        if urgent:
            decision.finding = self._conclude(update, signs, bool(spoiled), bool(bad_loss))
            decision.outcome.nonfinite_loss &= decision.finding is not None
        elif overflow and manual:
            self._keep_for_later(signs)
        elif overflow:
            self._look_at_overflow(update, signs, overflow, decision)
        finding = decision.finding
        if finding is not None and finding.cause == "unknown" and finding.op is None and not spoiled:
            decision.trace_next_steps = True
        return decision

    def _point(self, update: Update, norm: float, scale: float) -> Point:
        step = self._context.step
        losses = [loss.gauge.value for loss in step.losses if loss.trains]
        divisor = scale if scale > 0 else math.nan
        return Point(
            self._context.journal.ledger.attempted,
            sum(losses) / divisor if losses else None,
            None if step.scaling is UNSCALED else scale,
            None if update.sharded or not update.gradients else norm / divisor if update.gradients_are_scaled else norm,
        )

    def _bad_gradient(self, update: Update) -> tuple[Harm, torch.Tensor] | None:
        tracer = self._context.tracer
        owners = update.owners or [None] * len(update.gradients)
        with aside():
            bad = ((owner, g) for owner, g in zip(owners, update.gradients, strict=True) if not is_finite(g))
            if tracer is not None:
                bad = iter(sorted(bad, key=lambda pair: blame_order(tracer.trail_of(pair[1]))))
            for owner, gradient in bad:
                site = self._context.step.backward_site or Site.here()
                return Harm("gradient", census(gradient), gradient.dtype, site, owner), gradient
        return None

    def _signs(
        self, update: Update, gradient: tuple[Harm, torch.Tensor] | None, buffers_finite: bool, skipped: bool
    ) -> _Signs:
        context, step = self._context, self._context.step
        bad_loss = step.bad_loss
        spoiled = self._state.spoiled(look_closely=bool(bad_loss and not step.found))
        if spoiled is not None:
            return _Signs(found=spoiled, spoiled=True)
        if step.found is not None or (bad_loss is not None and not bad_loss.routine):
            return _Signs(bad_loss and bad_loss.harm, step.found)
        buffer = None if buffers_finite else self._state.bad_buffer()
        if buffer is not None:
            return _Signs(buffer.harm, buffer.found, buffer.before_step)
        if gradient is None:
            return _Signs()
        harm, values = gradient
        if not skipped:
            return _Signs(harm, context.traced(harm, values))
        trail = context.tracer.trail_of(values) if context.tracer else None
        origin = trail and first_accident(trail.origin)
        if origin is None or (origin.birth in ("unseen", "imported") and origin.phase == "backward"):
            return _Signs(overflow=_BLIND, bad_gradient=harm)
        routine = origin.birth == "received" or is_routine(origin) or (bad_loss is not None and bad_loss.routine)
        return _Signs(overflow=_ROUTINE if routine else _SUSPECT, bad_gradient=harm, values=values)

    def _inquiry(self, update: Update, harm: Harm | None) -> Inquiry:
        inquiry = self._context.inquiry(harm, alone=False, judged=set(map(id, update.owners)))
        stamp = self._context.step.gradients
        if harm is not None and harm.kind == "gradient" and stamp is not None and stamp.was_changed():
            inquiry.replay.gaps.add("what was done to the gradients between backward and the update")
        return inquiry

    def _conclude(self, update: Update, signs: _Signs, spoiled: bool, bad_loss: bool) -> Finding | None:
        context = self._context
        found_somewhere = context.ranks.any(signs.found is not None)
        if not found_somewhere and (repeated := self._counted_as_repeat(bad_loss)) is not None:
            return repeated
        inquiry = self._inquiry(update, signs.harm)
        local = signs.found
        if not found_somewhere:
            # A routine overflow earlier in the step must not be taken for the harm.
            setting = inquiry.setting
            local = inquiry.by_replay(
                1 / setting.loss_scale if setting.dynamic_scale and setting.loss_scale > 1 else 1.0
            )
            local = self._unless_harmless(local, signs.harm, inquiry)
        finding = context.respond(inquiry, local, spoiled=spoiled)
        if finding is not None:
            self._repeats = self._repeats + 1 if self._last is not None and self._last[0] is finding else 0
            self._last = finding, bad_loss
        return finding

    def _unless_harmless(self, local: Diagnosis | None, harm: Harm | None, inquiry: Inquiry) -> Diagnosis | None:
        if local is None or harm is None:
            return local
        if harm.kind == "buffer" and local.origin is None and harm.tensor is not None:
            self._state.accept_buffer(harm)
            return None
        scaled_too_far = local.finding.cause == "loss_scale" and harm.kind == "loss" and inquiry.setting.dynamic_scale
        return None if scaled_too_far else local

    def _counted_as_repeat(self, bad_loss: bool) -> Finding | None:
        """Once a finding has come several times running, a like failure is put down to it, and checked now and then."""
        if (
            self._last is None
            or self._last[1] != bad_loss
            or self._context.options.on_failure not in ("skip", "continue")
        ):
            return None
        if self._repeats + 1 < _TRUSTED_REPEATS or (self._repeats + 2) % _REPEATS_PER_REPLAY == 0:
            return None
        self._repeats += 1
        finding = self._last[0]
        finding.count += 1
        self._context.response.limit_skips(finding)
        return finding

    def _look_at_overflow(self, update: Update, signs: _Signs, look: int, decision: Decision) -> None:
        """The framework skips this step. That is a harm only if no scale cures it, or the scale has stopped falling."""
        context, overflows = self._context, self._overflows
        stuck = overflows.is_stuck(context.step.scaling.floor)
        if not (stuck or look == _SUSPECT or (look == _BLIND and overflows.deserves_a_look())):
            return
        inquiry = self._inquiry(update, signs.bad_gradient)
        incurable = inquiry.no_scale_cures()
        if not (stuck or incurable or (look == _SUSPECT and incurable is None)):
            scale = inquiry.setting.loss_scale
            # Tracing runs compiled code eagerly, so there it waits until the run is past hoping for.
            decision.trace_next_steps = (
                incurable is None and overflows.streak >= 4 and (scale <= 1 or not inquiry.compiled)
            )
            return
        if look == _SUSPECT or (look == _ROUTINE and not incurable):
            harm, values = signs.bad_gradient, signs.values if signs.overflow == look else None
            local = None if harm is None or values is None else context.traced(harm, values)
        else:
            local = inquiry.by_replay(0.0 if incurable else 1.0)
        if local is not None and local.origin is None and signs.bad_gradient is not None and stuck:
            local = Diagnosis(symptoms.stuck(signs.bad_gradient, inquiry.setting, overflows.streak))
            decision.trace_next_steps = True
        elif local is not None and (incurable or look == _SUSPECT):
            local.finding.summary += " The scaler would skip this step, but no loss scale can help."
        elif local is not None:
            local.finding.summary += f" {overflows.streak} in a row were skipped, and the loss scale is not falling."
        decision.finding = context.respond(inquiry, local, spoiled=False)

    def _keep_for_later(self, signs: _Signs) -> None:
        """Explain a bad gradient while it can be replayed, in case the program goes on to apply it."""
        if signs.overflow == _BLIND and self._context.tracer is None and self._overflows.deserves_a_look():
            inquiry = self._context.inquiry(signs.bad_gradient, alone=True)
            local = inquiry.by_replay()
            self._state.likely_cause = local if local is not None and local.origin is not None else None
