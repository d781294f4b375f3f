"""`whynan check`."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from whynan.cli.output import HtmlOption, JsonOption, Output
from whynan.errors import InputError

_SMALL_FILE = 5_000_000
_PathsArgument = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files, or a run's whole folder.")]


def check(paths: _PathsArgument, json: JsonOption = None, html: HtmlOption = None) -> None:
    """Read the configs, logs and checkpoints of a run, past or planned."""
    from whynan import forensics

    for target in filter(None, (json, html)):
        _refuse_to_overwrite(target, paths)
    output = Output(json, html)
    meter = _Meter()
    try:
        report = forensics.check(*paths, progress=meter.show)
    finally:
        meter.clear()
    raise typer.Exit(output.deliver(report, sys.stdout))


def _refuse_to_overwrite(target: Path, paths: list[Path]) -> None:
    """An earlier report in the run's folder may be replaced, but nothing else that is read."""
    if not target.is_file() or not any(target.resolve().is_relative_to(path.resolve()) for path in paths):
        return
    with target.open("rb") as file:
        start = file.read(64).lower()
    if target.stat().st_size and b'"schema"' not in start and not start.startswith(b"<!doctype html"):
        raise InputError(f"cannot write the report to {target}: it is one of the files being checked")


class _Meter:
    """Progress on stderr, once large files have taken a while: redrawn on a terminal, a few lines elsewhere."""

    def __init__(self) -> None:
        self._terminal = sys.stderr.isatty()
        self._due = time.monotonic() + 1
        self._drawn = False

    def show(self, path: Path, done: int, total: int) -> None:
        from whynan.render.words import printable

        if total < _SMALL_FILE or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + (0.2 if self._terminal else 5)
        text = f"reading {printable(path.name)[-50:]}: {done / max(total, done, 1):.0%} of {total / 1e6:,.0f} MB"
        sys.stderr.write(f"\r{text}\x1b[K" if self._terminal else f"{text}\n")
        sys.stderr.flush()
        self._drawn = self._terminal

    def clear(self) -> None:
        if self._drawn:
            sys.stderr.write("\r\x1b[K")
