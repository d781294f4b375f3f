"""Step time of whynan and its peers over the bare step, interleaved in one run on one thread.

python benchmarks/cost.py [mid] [tiny]
"""

import argparse
import contextlib
import functools

import torch
import turns
from models import SIZES, build, training_step
from transformers.debug_utils import DebugUnderflowOverflow

import whynan

# Steps under a tool, and under one that costs so little that it takes more to see it.
STEPS = {"mid": (6, 31), "tiny": (61, 601)}


def plain(size):
    model, batch = build(size)
    return training_step(model, batch)


def trace(watched):
    return whynan.trace()


def detect_anomaly(watched):
    return torch.autograd.set_detect_anomaly(True)


@contextlib.contextmanager
def debug_underflow_overflow(watched):
    model, _ = watched
    DebugUnderflowOverflow(model)
    yield
    for module in model.modules():
        module._forward_hooks.clear()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES))
    for size in parser.parse_args().sizes:
        few, many = STEPS[size]
        tools = {
            "whynan.watch": (turns.watch, many),
            "bare, again": (turns.bare, many // 2),
            "whynan.trace": (trace, few),
            "detect_anomaly": (detect_anomaly, few),
            "DebugUnderflowOverflow": (debug_underflow_overflow, few),
        }
        with turns.two_teams(functools.partial(plain, size)) as teams:
            turns.report(size, teams, tools)
