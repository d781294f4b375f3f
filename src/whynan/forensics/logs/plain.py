"""Lines from a training loop of the user's own, such as `step 120 | loss 2.31 | lr 3e-4`."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from whynan.forensics.logs.lines import Lines
from whynan.forensics.logs.series import Collector, Floats, Mask, Series, given, make_rows
from whynan.forensics.text import Chunk

_OTHER_LOSS = re.compile(rb"(?:val|valid|validation|test|best|min|max) loss")
_FEWEST_ROWS = 3


def _gives_a_loss(lines: Lines) -> Mask:
    """A quick look, so that only these lines need be copied."""
    buffer, found = lines.buffer, np.zeros(len(lines), bool)
    owners, places = lines.locate(b"oss")
    places = buffer.skip_filler(places)
    places = buffer.skip_filler(places + np.isin(buffer.bytes[places], list(b":=")))
    found[owners[np.isin(buffer.bytes[places], list(b"0123456789+-nNiIt"))]] = True
    return found


class PlainReader:
    def __init__(self) -> None:
        self._rows = Collector()

    def feed(self, lines: Lines) -> bool:
        if not (lines := lines.where(_gives_a_loss(lines))):
            return False
        spans = zip(lines.starts.tolist(), lines.ends.tolist(), strict=True)
        text = b" " + b"\n ".join([lines.buffer.data[start:end] for start, end in spans]) + b"\n"
        text = text.lower().translate(bytes.maketrans(b":=|,[]()\t", b" " * 9))
        if any(word in text for word in (b"val", b"test", b"best", b"min ", b"max ")):
            text = _OTHER_LOSS.sub(b"", text)
        plain = Lines.of(Chunk(text, 0))

        def column(*names: bytes) -> Floats:
            return plain.column(*(b" " + name + b" " for name in names))

        rows = make_rows(
            len(lines),
            line=lines.numbers,
            step=column(b"global_step", b"step", b"iter", b"iteration"),
            loss=column(b"train_loss", b"train/loss", b"loss"),
            lr=column(b"lr", b"learning_rate", b"learning rate"),
            grad_norm=column(b"grad_norm", b"grad norm"),
            scale=column(b"loss_scale", b"loss scale"),
            epoch=column(b"epoch"),
        )
        self._rows.add(rows[given(rows["loss"]) & (given(rows["step"]) | given(rows["epoch"]))])
        return False

    def series(self, path: Path) -> list[Series]:
        return [series for series in self._rows.series(path) if len(series.rows) >= _FEWEST_ROWS]
