"""DeepSpeed's messages, from 2020 to today: skipped steps, progress lines and a pipeline's loss."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from whynan.forensics.logs.lines import NUMBER, Lines, field, to_floats
from whynan.forensics.logs.series import ABSENT, FATAL, HESITATING, Collector, Floats, Mask, Series, given, make_rows

_ITERATION = field(r"Grad overflow on iteration:? (\d+)")
_SCALE_BEFORE = field(r"(?m)loss scale(?: from| at| of:) ([\d.e+-]+)(?: to |,|$)")
_ATTEMPTED = field(r"loss scale: ([\d.e+-]+),")
_REDUCED = field(r"(?:reducing|hysteresis) to ([\d.e+-]+)")
_RANK = field(r"Rank (\d+)")
_LAUNCHER_PREFIX = field(r"(?m)^(\[[a-z]*\d+(?:,\d+)?\]|[ \w.-]{1,40}(?=: )|)")
_TIME = field(r" (\d\d:\d\d:\d\d[,.]\d+)")
_STEP = field(r"step=(\d+), skipped=\d+,")
_SKIPPED = field(r"skipped=(\d+),")
_RATE = field(rf"lr=\[(?:np\.float\d+\(|tensor\()?{NUMBER}[]),]")
_PIPELINE_STEP = field(r"steps: (\d+) loss: ")
_PIPELINE_LOSS = field(rf" loss: {NUMBER} ")
_GAVE_UP = "already at minimum"


class ProgressReader:
    """`step=10, skipped=4, lr=[...]`, and the pipeline engine's `steps: 10 loss: 9.8`."""

    markers = ("skipped=", "iter time (s)")

    def __init__(self) -> None:
        self._counts = Collector()
        self._losses = Collector()

    def feed(self, lines: Lines, text: str) -> None:
        counts, losses = (lines.containing(marker) for marker in self.markers)
        rows = make_rows(
            len(counts),
            line=counts.numbers,
            step=counts.column(_STEP),
            skipped_total=counts.column(_SKIPPED),
            lr=counts.column(_RATE),
        )
        # The line for step 0 is printed at start-up, also when a run resumes.
        self._counts.add(rows[rows["step"] > 0])
        step, loss = losses.column(_PIPELINE_STEP), losses.column(_PIPELINE_LOSS)
        self._losses.add(make_rows(len(losses), line=losses.numbers, step=step, loss=loss)[given(step) & given(loss)])

    def series(self, path: Path) -> list[Series]:
        return [*self._counts.series(path), *self._losses.series(path)]


class OverflowReader:
    """One row for each skipped step, though every rank may report it, and in up to three lines."""

    markers = ("Skipping step", "Grad overflow on", _GAVE_UP)

    def __init__(self) -> None:
        self._numbered = Collector()
        self._unnumbered = Collector()
        self._has_numbers = False
        self._speaker: tuple[str, str] | None = None
        self._recent = np.empty((0, 3))
        self._gave_up: int | None = None

    def feed(self, lines: Lines, text: str) -> None:
        if "Grad overflow on" in text:
            self._iterations(lines)
        if not self._has_numbers and "Skipping step" in text:
            self._messages(lines.containing("Skipping step"))
        if _GAVE_UP in text:
            # A traceback quotes the source line too; only the exception itself counts.
            raised = lines.containing(_GAVE_UP)
            numbers = raised.numbers[~raised.has('"Current loss scale')]
            self._gave_up = int(numbers[-1]) if len(numbers) else self._gave_up

    def series(self, path: Path) -> list[Series]:
        found = (self._numbered if self._has_numbers else self._unnumbered).series(path, skips_only=True)
        if self._gave_up is not None and not found:
            return [Series(path, make_rows(1, line=self._gave_up, mark=FATAL), skips_only=True)]
        if self._gave_up is not None and self._gave_up > found[0].rows["line"][-1]:
            found[0].rows["mark"][-1] = FATAL
        return found

    def _iterations(self, lines: Lines) -> None:
        numbered = lines.has("Grad overflow on")
        scaled = lines.has(" loss scale ") & ~lines.has("Increasing")
        steps = lines.where(numbered).column(_ITERATION)
        scales = lines.where(scaled).column(_SCALE_BEFORE)
        places = np.flatnonzero(numbered)
        if numbered[-1] and len(steps) > 1 and steps[-1] < steps[-2]:
            steps[-1] = ABSENT  # the file ends within this number
        # Of a step's copies, the first is followed by its own scale.
        stated = np.flatnonzero(scaled)[given(scales)]
        following = np.searchsorted(stated, places)
        rows = make_rows(len(steps), line=lines.numbers[numbered], step=steps, skipped=1)
        rows["scale"] = np.append(scales[given(scales)], ABSENT)[following]
        kept = np.append(lines.where(scaled).has("hysteresis")[given(scales)], False)
        rows["mark"][kept[following]] = HESITATING
        self._has_numbers |= bool(given(steps).any())
        self._numbered.add(rows[given(steps)])

    def _messages(self, lines: Lines) -> None:
        lines = lines.where(lines.has("OVERFLOW") | lines.has("verflow"))
        if not len(lines):
            return
        speakers = list(zip(lines.words(_RANK), lines.words(_LAUNCHER_PREFIX), strict=True))
        ranked = bool(speakers[0][0])
        if ranked:
            speakers = [(rank, "") for rank, _ in speakers]
        self._speaker = self._speaker or speakers[0]
        lines = lines.where(np.array([speaker == self._speaker for speaker in speakers]))
        attempted, reduced = lines.column(_ATTEMPTED), lines.column(_REDUCED)
        rows = make_rows(len(lines), line=lines.numbers, scale=attempted, skipped=1)
        rows["mark"][lines.has("hysteresis")] = HESITATING
        messages = np.concatenate([self._recent, np.column_stack([_seconds(lines), attempted, reduced])])
        self._unnumbered.add(rows[~_echoes(messages, ranked)[len(self._recent) :]])
        self._recent = messages[-256:]


def _seconds(lines: Lines) -> Floats:
    digits = to_floats("\n".join(lines.words(_TIME)).replace(":", "").replace(",", ".").split("\n"))[: len(lines)]
    clock = np.maximum(digits, 0)
    return np.where(given(digits), clock // 10_000 * 3600 + clock // 100 % 100 * 60 + clock % 100, np.nan)


def _echoes(messages: Floats, ranked: bool) -> Mask:
    """Which of the (time, scale, next scale) messages repeat an earlier one.

    Equal times settle it. A change of scale cannot recur before the scale has grown back, so one that recurs
    within a second, or at once in a log without times, is another rank's copy.
    """
    time, attempted, reduced = messages.T
    order = np.lexsort((time, reduced, attempted))
    time, attempted, reduced = time[order], attempted[order], reduced[order]
    same = (attempted[1:] == attempted[:-1]) & (reduced[1:] == reduced[:-1])
    gap = np.diff(time)
    near = np.where(np.isnan(gap), np.diff(order) == 1, (gap < 1) & (not ranked))
    echoes = np.zeros(len(messages), bool)
    echoes[order[1:]] = same & ((gap == 0) | (near & (attempted != reduced)[1:]))
    return echoes
