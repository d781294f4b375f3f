"""Lines from a hand-written loop, such as `step 120 | loss 2.31 | lr 3e-4`."""

from __future__ import annotations

import re
from pathlib import Path

from whynan.forensics.logs.lines import Lines, field
from whynan.forensics.logs.series import Collector, Series, given, make_rows

_VALUE = r" *[:= ] *(?:tensor\()?([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))(?!\w)"
_STEP = field(r"\b(?:global_step|step|iter|iteration) *[:= ] *\[?(\d+)")
_LOSS = field(r"(?<![\w/])(?<!val )(?<!eval )(?<!test )(?<!valid )(?<!validation )(?:train[_/])?loss" + _VALUE)
_RATE = field(r"\b(?:lr|learning[ _]rate)" + _VALUE)
_NORM = field(r"grad[ _]norm" + _VALUE)
_SCALE = field(r"loss[ _]scale" + _VALUE)
_LONGEST = 500
_FEWEST_ROWS = 3


class PlainReader:
    markers = ("loss", "Loss")

    def __init__(self) -> None:
        self._rows = Collector()

    def feed(self, lines: Lines, text: str) -> None:
        lines = lines.containing("oss")
        lines = Lines([re.sub(" +", " ", line[:_LONGEST].lower()) for line in lines.texts], lines.numbers)
        lines = lines.where(given(lines.column(_STEP)))
        rows = make_rows(
            len(lines),
            line=lines.numbers,
            step=lines.column(_STEP),
            loss=lines.column(_LOSS),
            lr=lines.column(_RATE),
            grad_norm=lines.column(_NORM),
            scale=lines.column(_SCALE),
        )
        self._rows.add(rows[given(rows["loss"])])

    def series(self, path: Path) -> list[Series]:
        return [series for series in self._rows.series(path) if len(series.rows) >= _FEWEST_ROWS]
