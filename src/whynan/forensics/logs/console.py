"""A console log, in which the lines of several frameworks mix with everything else that a job prints."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

from whynan.forensics.configs.printed import PrintedArguments
from whynan.forensics.configs.recipe import Recipe
from whynan.forensics.logs.deepspeed import OverflowReader, ProgressReader
from whynan.forensics.logs.lines import Lines
from whynan.forensics.logs.megatron import MegatronReader
from whynan.forensics.logs.plain import PlainReader
from whynan.forensics.logs.series import Series, given
from whynan.forensics.logs.trainer import TrainerReader
from whynan.forensics.text import TextFile

_ROWS_THAT_SHOW_LIFE = 3


class LineReader(Protocol):
    """Is fed each chunk that holds one of its `markers`."""

    @property
    def markers(self) -> tuple[str, ...]: ...

    def feed(self, lines: Lines, text: str) -> None: ...

    def series(self, path: Path) -> list[Series]: ...


def read_console(file: TextFile) -> tuple[list[Series], list[Recipe]]:
    """One series for each kind of line in the log, and the arguments printed in it."""
    known: list[LineReader] = [MegatronReader(), TrainerReader()]
    readers: list[LineReader] = [*known, ProgressReader(), OverflowReader()]
    plain: LineReader | None = PlainReader()
    arguments = PrintedArguments()
    for chunk in file.chunks():
        arguments.feed(chunk)
        lines = None
        for reader in (*readers, plain):
            if reader is plain and plain and any(other.series(file.path) for other in known):
                plain = None
            elif reader and any(marker in chunk.text for marker in reader.markers):
                lines = lines or Lines.of(chunk)
                reader.feed(lines, chunk.text)
    found = [series for reader in (*readers, plain) if reader for series in reader.series(file.path)]
    for skips in (series for series in found if series.skips_only):
        skips.outlived = any(_goes_on(series, skips.rows["line"][-1]) for series in found if not series.skips_only)
    return found, arguments.recipes(file.path)


def _goes_on(series: Series, line: float) -> bool:
    later = series.rows[series.rows["line"] > line]
    return int((given(later["loss"]) | given(later["skipped_total"])).sum()) >= _ROWS_THAT_SHOW_LIFE
