"""The iteration lines of Megatron-LM, Megatron-DeepSpeed and GPT-NeoX."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from whynan.forensics.logs.lines import NUMBER, Lines, field
from whynan.forensics.logs.series import ABSENT, OMITTED, Collector, Series, given, make_rows


def _cell(name: str) -> re.Pattern[str]:
    # The closing bar tells a whole number from one that was cut off.
    return field(rf"{name}: *{NUMBER} *\|")


_STEP = field(r"iteration +(\d+) */ *\d+ *\|")
_LANGUAGE_LOSS = _cell("lm[ _]loss")
_ANY_LOSS = _cell("loss")
_RATE = _cell("learning[ _]rate")
_SCALE = _cell("loss[ _]scale")
_NORM = _cell("grad[ _]norm")
_SKIPPED = _cell("skipped iterations")
_NANS = field(r"nan iterations: *(\d+)")
_STOPPED = "found NaN in local forward loss"
_STOPPED_AT = field(r"iteration (\d+)")


class MegatronReader:
    markers = ("iteration ", _STOPPED)

    def __init__(self) -> None:
        self._rows = Collector()
        self._loss = _ANY_LOSS
        self._last_step = 0.0

    def feed(self, lines: Lines, text: str) -> None:
        self._iterations(lines.containing("iteration "))
        if _STOPPED in text:
            stops = lines.containing(_STOPPED)
            step = stops.column(_STOPPED_AT).max()
            step = step if step != ABSENT else self._last_step + 1
            self._rows.add(make_rows(1, line=stops.numbers[0], step=step, loss=np.nan))

    def series(self, path: Path) -> list[Series]:
        return self._rows.series(path)

    def _iterations(self, lines: Lines) -> None:
        steps = lines.column(_STEP)
        lines, steps = lines.where(given(steps)), steps[given(steps)]
        if not len(lines):
            return
        if self._loss is _ANY_LOSS and _LANGUAGE_LOSS.search(lines.joined):
            self._loss = _LANGUAGE_LOSS
        rows = make_rows(
            len(lines),
            line=lines.numbers,
            step=steps,
            loss=lines.column(self._loss),
            lr=lines.column(_RATE),
            scale=lines.column(_SCALE),
            grad_norm=lines.column(_NORM),
            skipped=lines.column(_SKIPPED),
            nans=lines.column(_NANS),
        )
        # The loss is printed only if its average compares above zero, which NaN does not.
        omitted = ~given(rows["loss"]) & (rows["skipped"] == 0) & (rows["nans"] == 0)
        if omitted.any():
            name = "lm[ _]loss" if self._loss is _LANGUAGE_LOSS else "loss"
            garbled = np.array([bool(word) for word in lines.where(omitted).words(field(f"({name}):"))])
            rows["mark"][np.flatnonzero(omitted)[~garbled]] = OMITTED
        # Skipped steps add nothing to the average, so an interval of only those prints 0.
        rows["loss"][(rows["loss"] == 0) & (rows["skipped"] > 0)] = ABSENT
        whole = given(rows["loss"]) | given(rows["skipped"])
        self._rows.add(rows if whole.all() else rows[whole])
        self._last_step = steps[-1]
