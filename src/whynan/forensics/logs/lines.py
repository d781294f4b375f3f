"""Picks lines out of a chunk of a log, and a column of numbers out of those lines, without a loop in Python."""

from __future__ import annotations

import functools
import re
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from whynan.forensics.logs.series import ABSENT, Floats, Mask
from whynan.forensics.text import Chunk

NUMBER = r"([-+.\w]+)"


def field(pattern: str) -> re.Pattern[str]:
    """A pattern with one group. It takes the rest of the line too, so it matches at most once in each."""
    return re.compile(pattern + ".*")


def to_floats(words: list[str]) -> Floats:
    if words and words.count(words[0]) == len(words):
        return np.full(len(words), _to_float(words[0]))
    try:
        return np.fromiter(map(float, words), np.float64, len(words))
    except ValueError:
        return np.fromiter(map(_to_float, words), np.float64, len(words))


def _to_float(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return ABSENT


class Lines:
    """Lines, and the line number of each. Each redrawing of a progress bar is a line here, under one number."""

    def __init__(self, texts: list[str], numbers: NDArray[np.int64]) -> None:
        self.texts = texts
        self.numbers = numbers

    @classmethod
    def of(cls, chunk: Chunk) -> Lines:
        texts = chunk.text.split("\n")
        numbers = np.arange(chunk.line, chunk.line + len(texts))
        if "\r" in chunk.text:
            numbers = np.repeat(numbers, [text.count("\r") + 1 for text in texts])
            texts = chunk.text.replace("\r", "\n").split("\n")
        return cls(texts, numbers)

    def __len__(self) -> int:
        return len(self.texts)

    @functools.cached_property
    def joined(self) -> str:
        return "\n".join(self.texts)

    def has(self, marker: str) -> Mask:
        return np.frombuffer(bytearray([marker in text for text in self.texts]), bool)

    def where(self, mask: Mask) -> Lines:
        return self if mask.all() else Lines(list(compress(self.texts, mask.tolist())), self.numbers[mask])

    def containing(self, marker: str) -> Lines:
        return self.where(self.has(marker))

    def words(self, pattern: re.Pattern[str]) -> list[str]:
        """What a `field` captures in each line, or an empty string."""
        found: list[str] = pattern.findall(self.joined)
        if len(found) == len(self):
            return found
        if not found:
            return [""] * len(self)
        return [match[1] if match else "" for match in map(pattern.search, self.texts)]

    def column(self, pattern: re.Pattern[str]) -> Floats:
        return to_floats(self.words(pattern))
