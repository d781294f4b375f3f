"""A console log, in which the lines of several frameworks mix with everything else that a job prints."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

import numpy as np

from whynan.forensics.configs.printed import PrintedArguments
from whynan.forensics.configs.recipe import Recipe
from whynan.forensics.logs.deepspeed import OverflowReader, ProgressReader
from whynan.forensics.logs.lines import Lines
from whynan.forensics.logs.megatron import MegatronReader
from whynan.forensics.logs.plain import PlainReader
from whynan.forensics.logs.series import Rows, Series, given
from whynan.forensics.logs.trainer import TrainerReader
from whynan.forensics.text import TextFile

_ROWS_THAT_SHOW_LIFE = 3


class LineReader(Protocol):
    def feed(self, lines: Lines) -> bool:
        """Read the next lines, and say whether they showed that this reader is the one for the log's loss."""

    def series(self, path: Path) -> list[Series]: ...


def read_console(file: TextFile) -> tuple[list[Series], list[Recipe]]:
    """One series for each kind of line in the log, and the arguments printed in it."""
    readers: list[LineReader] = [MegatronReader(), TrainerReader(), ProgressReader(), OverflowReader()]
    last_resort: list[LineReader] = [PlainReader()]
    arguments = PrintedArguments()
    for chunk in file.chunks():
        lines = Lines.of(chunk)
        if any(len(lines.buffer.find(marker)) for marker in arguments.markers):
            arguments.feed(chunk)
        if sum(reader.feed(lines) for reader in readers):
            last_resort.clear()
        for reader in last_resort:
            reader.feed(lines)
    found = [series for reader in readers + last_resort for series in reader.series(file.path)]
    for skips in (series for series in found if series.skips_only):
        for series in found:
            if not skips.numbered and not series.skips_only and series.numbered:
                _number_skips(skips.rows, series.rows)
        skips.outlived = any(_goes_on(series, skips.rows["line"][-1]) for series in found if not series.skips_only)
    return found, arguments.recipes(file.path)


def _number_skips(skips: Rows, steps: Rows) -> None:
    """If every step has a line, a message about a skip belongs to the step whose line comes next."""
    following = np.searchsorted(steps["line"], skips["line"])
    numbers = np.concatenate([[0], steps["step"], steps["step"][-1:] + 1])
    if (np.diff(following) > 0).all() and (np.diff(numbers)[following] == 1).all() and following[0] < len(steps):
        skips["step"] = numbers[following + 1]


def _goes_on(series: Series, line: float) -> bool:
    later = series.rows[series.rows["line"] > line]
    return int((given(later["loss"]) | given(later["skipped_total"])).sum()) >= _ROWS_THAT_SHOW_LIFE
