"""What happens once a harm is certain: proof, repair, the incident, and the policy's decision."""

from __future__ import annotations

import dataclasses
import os
import shlex
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from whynan.diagnosis.experiments import CannotRun
from whynan.diagnosis.explain import Diagnosis
from whynan.findings import Experiment, Finding, Fix, serial
from whynan.guard.incident import Archive
from whynan.guard.inquiry import Inquiry
from whynan.guard.journal import Journal
from whynan.guard.mending import Mender, can_be_mended
from whynan.guard.options import Options
from whynan.guard.ranks import Ranks

if TYPE_CHECKING:
    from whynan.repair import Plan

_WINDOW = 100
_PLAN_FIGURES = ("relative_error", "gradient_error", "headroom")
_QUICK_REPLAY = 20.0  # seconds; a plan costs several replays, so a slower step gets one only when asked


class Response:
    def __init__(self, options: Options, journal: Journal, models: Callable[[], Sequence[nn.Module]]) -> None:
        self.mender = Mender()
        self._options, self._journal, self._models = options, journal, models
        self._archive = Archive(options.out)
        self._dropped: deque[bool] = deque(maxlen=_WINDOW)

    def note_step(self, dropped: bool) -> None:
        self._dropped.append(dropped)

    def respond(
        self, inquiry: Inquiry, local: Diagnosis | None, *, spoiled: bool, may_stop: bool = True
    ) -> Finding | None:
        """Enter the finding in the journal and return it. Its severity is `warning` if the policy gets past it."""
        finding, mine = inquiry.choose(local)
        if finding is None:
            return None
        policy = self._options.on_failure if may_stop else "continue"
        repeat = self._journal.known(finding) is not None
        wants_plan = policy == "repair" and not spoiled and can_be_mended(finding)
        plan = None
        if mine and local is not None and (not repeat or wants_plan):
            if not repeat:
                inquiry.prove(local)
            if wants_plan or (can_be_mended(finding) and inquiry.replay_seconds < _QUICK_REPLAY):
                plan = self._solve(inquiry, local)
        repaired = wants_plan and self._apply_everywhere(inquiry, plan)
        gets_past = not spoiled and (policy == "skip" or repaired)
        finding.severity = "warning" if gets_past else "error"
        if policy == "repair" and not (spoiled or wants_plan or repeat):
            finding.summary += " A plan repairs only a float16 overflow in the forward pass, so the run stops."
        if mine and (not repeat or plan):
            self._save(inquiry, finding, plan, repaired)
        if inquiry.ranks.several and not repeat:
            shared = inquiry.ranks.gather([serial.encode(finding), self._journal.incident] if mine else None)
            data, self._journal.incident = next(filter(None, shared), [serial.encode(finding), None])
            finding = serial.decode(Finding, data, "finding")

        entry = self._journal.add(finding, tell=False)
        if repeat and plan:
            entry.fixes = [*finding.fixes[:1], *(fix for fix in entry.fixes if not fix.command)]
        if not gets_past:
            entry.severity = "error"
        self.limit_skips(entry)
        goes_on = entry.severity == "warning" or policy == "continue"
        if goes_on and not repeat and not inquiry.ranks.rank:
            self._journal.tell(entry)
        return entry

    def limit_skips(self, finding: Finding) -> None:
        """Make `finding` an error if skipping this step too would pass the limit."""
        most, recent = self._options.max_skips, list(self._dropped)
        in_a_row = len(recent) >= most and all(recent[-most:])
        if finding.severity == "warning" and (in_a_row or sum(recent) >= max(_WINDOW // 2, most)):
            how = f"{most} steps in a row" if in_a_row else f"{sum(recent)} of the last {len(recent)} steps"
            finding.severity = "error"
            finding.summary += f" whynan has skipped {how}, which is its limit, and stops."
            if finding in self._journal.told:
                self._journal.told.remove(finding)

    def _solve(self, inquiry: Inquiry, diagnosis: Diagnosis) -> Plan | None:
        entry = inquiry.failure.entry if inquiry.failure else len(inquiry.replay.recording.entries)
        try:
            plan = self.mender.solve(inquiry.replay, self._models(), diagnosis.module, entry)
        except CannotRun as reason:
            if self._options.on_failure == "repair":
                diagnosis.finding.experiments.append(Experiment("a repair plan", "not_run", str(reason)))
                diagnosis.finding.summary += f" There is no verified repair: {str(reason).rstrip('.')}."
            return None
        self._journal.ranges = plan.report.ranges
        figures = plan.report.measurements
        diagnosis.finding.evidence["plan"] = {name: figures[name] for name in _PLAN_FIGURES if name in figures}
        return plan

    def _apply_everywhere(self, inquiry: Inquiry, plan: Plan | None) -> bool:
        if inquiry.ranks.several:
            plan = _shared(plan, inquiry.ranks)
        return not inquiry.ranks.any(not (plan and self.mender.apply(plan, self._models())))

    def _save(self, inquiry: Inquiry, finding: Finding, plan: Plan | None, repaired: bool) -> None:
        folder = self._archive.place_for(finding, with_plan=plan is not None)
        if plan is not None:
            proven = [fix for fix in finding.fixes if fix.verified]
            finding.fixes = [self._plan_fix(plan, folder, repaired), *proven[:1]]
        if folder is None:
            return
        report = dataclasses.replace(self._journal.report(), findings=[finding], incident=str(folder))
        try:
            self._archive.save(folder, report, inquiry.replay, inquiry.setting, self._models(), plan)
        except Exception as error:  # a full disk, or a tensor that the format cannot hold: only the incident is lost
            if os.path.isdir(folder):  # another run took this name meanwhile
                finding.fixes = finding.fixes[1:] if plan is not None else finding.fixes
                self._save(inquiry, finding, plan, repaired)
                return
            finding.evidence["incident"] = f"not saved: {error}"
            finding.summary += f" (No incident was saved: {error}.)"
            if plan is not None:
                finding.fixes[0] = self._plan_fix(plan, None, repaired)
        else:
            self._journal.incident = str(folder)

    def _plan_fix(self, plan: Plan, folder: Path | None, repaired: bool) -> Fix:
        summary = f"{'Applied: ' * repaired}{plan.describe()} Solved and checked on this one batch"
        if folder is None:
            return Fix(summary, verified=True)
        path = str(folder / "plan.json").removeprefix(f"{Path.cwd()}/")
        if self._options.command:
            return Fix(summary, True, f"whynan run --plan {shlex.quote(path)} {self._options.command}")
        return Fix(f"{summary}; use it with whynan.Plan.load({path!r}).apply(model)", verified=True)


def _shared(plan: Plan | None, ranks: Ranks) -> Plan | None:
    """The plan that one of the ranks has solved."""
    from whynan.repair import Plan

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plan.json")
        if plan is not None:
            plan.save(path)
        text = next(filter(None, ranks.gather(path.read_text(encoding="utf-8") if plan is not None else None)), None)
        if plan is not None or text is None:
            return plan
        path.write_text(text, encoding="utf-8")
        return Plan.load(path)
