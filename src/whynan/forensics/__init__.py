"""Explains a run from its files: readers for configs, logs and checkpoints, and rules over what they read."""

from whynan.forensics.story import check

__all__ = ["check"]
