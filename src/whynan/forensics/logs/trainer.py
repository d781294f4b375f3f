"""The dictionaries that Trainer prints, with numbers bare (Transformers 4) or quoted (Transformers 5)."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from whynan.forensics.logs.lines import Lines, field
from whynan.forensics.logs.series import ABSENT, Collector, Floats, Rows, Series, given, make_rows

_BAR = re.compile(r"%\|[^|]*\| *(\d+)/\d+ \[")
_BAR_REACH = 4


def _entry(name: str, quote: str) -> re.Pattern[str]:
    return field(rf"{name}{quote}: ?(?:tensor\(|np\.float\d+\(|['\"]|)([-+.\w]+)")


class TrainerReader:
    markers = ("loss':", 'loss":')

    def __init__(self) -> None:
        self._rows = Collector()
        self._numbered = True

    def feed(self, lines: Lines, text: str) -> None:
        quote = "'" if "loss':" in text else '"'
        marker = f"loss{quote}:"
        chosen = np.frombuffer(bytearray([marker in line and "}" in line for line in lines.texts]), bool)
        records = lines.where(chosen)

        def column(name: str) -> Floats:
            return records.column(_entry(name, quote))

        def rare(name: str) -> Floats | float:
            return column(name) if name in records.joined else ABSENT

        rows = make_rows(
            len(records),
            line=records.numbers,
            loss=column(quote + "loss"),
            grad_norm=column("grad_norm"),
            lr=column("learning_rate"),
            epoch=column("epoch"),
            eval_loss=rare("eval_loss"),
            scale=rare("loss_scale"),
            step=rare(quote + "step") if quote + "step" in records.joined else rare("global_step"),
        )
        if "%|" in text and self._numbered and not given(rows["step"]).any():
            self._number(rows, lines, np.flatnonzero(chosen))
        wanted = given(rows["loss"]) | given(rows["eval_loss"])
        self._rows.add(rows if wanted.all() else rows[wanted])

    def series(self, path: Path) -> list[Series]:
        found = self._rows.series(path, hides_nan=True)
        for series in found:
            steps, training = series.rows["step"], given(series.rows["loss"])
            if not self._numbered or not given(steps[training]).any():
                steps[:] = ABSENT
        return found

    def _number(self, rows: Rows, lines: Lines, places: np.typing.NDArray[np.intp]) -> None:
        """Take each step from the progress bar before it, if the epochs confirm that this is the training bar."""
        training = given(rows["loss"])
        steps = np.array([_bar_before(lines.texts, place) for place in places[training].tolist()])
        known = given(steps)
        if known.sum() < 2:
            return
        epochs = rows["epoch"][training][known]
        if given(epochs).all() and steps[known].max() > steps[known].min() and known.mean() > 0.8:
            expected = steps[known] * epochs.max() / steps[known].max()
            if np.allclose(epochs, expected, rtol=0.01, atol=0.011):
                rows["step"][training] = steps
                return
        self._numbered = False


def _bar_before(texts: list[str], place: int) -> float:
    for text in reversed(texts[max(place - _BAR_REACH, 0) : place + 1]):
        if match := _BAR.search(text):
            return float(match[1])
    return ABSENT
