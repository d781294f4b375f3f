"""Wording that the terminal and the HTML page share."""

from __future__ import annotations

import os
import re
from typing import Any

from whynan.findings import Finding, Hop, Report, Source

_PHASES = {
    "init": "during initialisation",
    "data": "in the data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
}
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_LISTED_SAMPLES = 8


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a user's string cannot drive a terminal."""
    return _CONTROL.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def headline(finding: Finding) -> str:
    """For example "overflow in the forward pass, step 212, rank 3"."""
    parts = [f"{finding.cause} {_PHASES.get(finding.phase or '', '')}".strip()]
    if finding.step is not None:
        parts.append(f"step {finding.step}")
    if finding.rank is not None:
        parts.append(f"rank {finding.rank}")
    if finding.count > 1:
        parts.append(f"{finding.count:,} times")
    return ", ".join(parts)


def place(source: Source) -> str:
    """`file:line`, relative to the installed packages or the working directory."""
    file = _INSTALLED.sub("", source.file).removeprefix(os.getcwd() + os.sep)
    return file if source.line is None else f"{file}:{source.line}"


def location(finding: Finding) -> str | None:
    """The source line and, if that lies in a library, the user's line that called it."""
    if finding.source is None:
        return None
    own = next((frame for frame in finding.stack if not _INSTALLED.match(frame.file)), finding.source)
    here, caller = place(finding.source), place(own)
    return here if caller == here else f"{here}, called from {caller}"


def subject(finding: Finding) -> str:
    """The module with its op and dtype, as far as they are known."""
    detail = ", ".join(filter(None, (finding.op, finding.dtype)))
    return f"{finding.module} ({detail})" if finding.module and detail else finding.module or detail


def samples(rows: list[int]) -> str:
    listed = ", ".join(map(str, rows[:_LISTED_SAMPLES]))
    more = f" and {len(rows) - _LISTED_SAMPLES:,} more" if len(rows) > _LISTED_SAMPLES else ""
    return f"sample{'s' * (len(rows) > 1)} {listed}{more}"


def hop(stop: Hop) -> str:
    name = f"{stop.module.rpartition('.')[2]} {stop.op}" if stop.module else stop.op
    return f"{name} ({stop.effect})" if stop.effect else name


def figure(value: Any) -> str:
    """A measurement for reading: thousands separated, a few significant digits."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return ", ".join(map(figure, value)) if isinstance(value, (list, tuple)) else str(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def verdict(report: Report) -> str:
    """The report in one line."""
    counts = {level: sum(f.severity == level for f in report.findings) for level in ("error", "warning")}
    found = ", ".join(f"{count} {level}{'s' * (count > 1)}" for level, count in counts.items() if count)
    return f"{report.status}: {found or 'no error found'}"
