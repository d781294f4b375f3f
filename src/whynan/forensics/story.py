"""Reads every file of a run and tells one story: what went wrong, from which step, and where to resume."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from whynan.errors import InputError
from whynan.findings import Finding, Report
from whynan.forensics.checkpoints.stored import Contents
from whynan.forensics.configs.recipe import Recipe
from whynan.forensics.configs.rules import config_findings
from whynan.forensics.files import Entry, list_files
from whynan.forensics.recognise import read
from whynan.forensics.refusals import Unreadable, Unrecognised
from whynan.forensics.text import Progress, TextFile

if TYPE_CHECKING:
    from whynan.forensics.logs.series import Series

_SEVERITIES = ("error", "warning", "note")
_MOST_LISTED = 30


@dataclass
class _Evidence:
    recipes: list[Recipe] = field(default_factory=list)
    logs: list[Series] = field(default_factory=list)
    saved: list[tuple[Entry, Contents]] = field(default_factory=list)
    unread: list[Entry] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    files_read: int = 0


def check(*paths: str | os.PathLike[str], progress: Progress | None = None) -> Report:
    """Explain a run, past or planned, from its configs, logs and checkpoints.

    Each path is a file or a folder. Files are recognised by their content; none is run or written to.
    `progress` is called with a file, the bytes read of it and its size. Raises `InputError` if a file that was
    named cannot be read. Such a file within a folder is listed in the report instead.
    """
    if not paths:
        raise InputError("check needs at least one file or folder")
    evidence = _gather([Path(path) for path in paths], progress)
    report = Report(config_findings(evidence.recipes), unseen=evidence.unseen)
    for finding in report.findings:
        _quote(finding)
    events = []
    if evidence.logs:
        from whynan.forensics.logs.rules import review_logs

        review = review_logs(evidence.logs)
        events, report.ledger, report.history = review.findings, review.ledger, review.history
    if evidence.saved:
        from whynan.forensics.checkpoints.grouping import group
        from whynan.forensics.checkpoints.rules import review_checkpoints

        failures = [found.step for found in events if found.severity == "error" and found.step is not None]
        checkpoints = group(evidence.saved, evidence.unread, report.unseen)
        try:
            found, report.last_clean_checkpoint = review_checkpoints(checkpoints, min(failures, default=None), progress)
        except (OSError, ValueError) as error:
            raise InputError(f"a checkpoint changed or vanished while it was being read: {error}") from None
        events += found
    if all(finding.step is not None for finding in events if finding.severity == "error"):
        events.sort(key=lambda finding: finding.step or 0)
    report.findings = sorted(report.findings + events, key=lambda finding: _SEVERITIES.index(finding.severity))
    if evidence.passed_over:
        listed, more = evidence.passed_over[:_MOST_LISTED], len(evidence.passed_over) - _MOST_LISTED
        report.measurements["files_read"] = evidence.files_read
        report.measurements["not_recognised"] = listed + [f"and {more:,} more"] * (more > 0)
    return report


def _gather(paths: list[Path], progress: Progress | None) -> _Evidence:
    evidence = _Evidence()
    entries = list_files(paths, evidence.unseen)
    listed = {entry.path for entry in entries}
    for entry in entries:
        try:
            reading = read(entry, progress)
        except (Unrecognised, Unreadable) as error:
            if entry.root is None:
                raise InputError(f"cannot check {entry.path}: {error}") from None
            if isinstance(error, Unreadable):
                evidence.unseen.append(f"{entry.path}: {error}")
                evidence.unread.append(entry)
            else:
                evidence.passed_over.append(str(entry.path.relative_to(entry.root)))
            continue
        evidence.files_read += 1
        evidence.recipes += reading.recipes
        _add_logs(evidence.logs, reading.logs)
        if reading.contents:
            evidence.saved.append((entry, reading.contents))
        if reading.gap:
            evidence.unseen.append(f"{entry.path}: {reading.gap}")
        entries += [Entry(shard, entry.root) for shard in reading.shards if shard not in listed]
        listed.update(reading.shards)
    if not evidence.files_read and not evidence.unseen:
        raise InputError(f"cannot check {', '.join(map(str, paths))}: no config, log or checkpoint was found there")
    return evidence


def _add_logs(logs: list[Series], new: list[Series]) -> None:
    """Each checkpoint's `trainer_state.json` repeats the one before and goes on. Only the longest is kept."""
    for series in new:
        for index, known in enumerate(logs):
            if known.path.name == series.path.name and all(one.hides_nan and one.numbered for one in (known, series)):
                short, long = sorted((known, series), key=lambda one: len(one.rows))
                if short.rows["loss"].tobytes() == long.rows["loss"][: len(short.rows)].tobytes():
                    logs[index] = long
                    break
        else:
            logs.append(series)


def _quote(finding: Finding) -> None:
    """Add the text of a setting's line, if that is near the top of its file."""
    source = finding.source
    if source is None or source.line is None:
        return
    lines = TextFile(Path(source.file)).head.split("\n")
    if source.line <= len(lines) and len(lines[source.line - 1]) <= 200:
        finding.source = replace(source, code=lines[source.line - 1].strip())
