"""Step time of whynan and its peers over the bare step, interleaved in one run on one thread.

python benchmarks/cost.py [mid] [tiny]

The tools take turns on one model, each attached for a whole block of steps, as in a run. A block of `watch`
starts at step 0, so it holds the early warning's densest sampling.
"""

import argparse
import contextlib
import statistics
import time

import torch
from models import SIZES, build
from transformers.debug_utils import DebugUnderflowOverflow

import whynan
from whynan.guard.supervisor import Supervisor
from whynan.patching import patched

# Rounds, steps in a block, and steps in a block of the tools that cost so little that it takes more to see it.
SCHEDULE = {"mid": (3, 3, 12), "tiny": (5, 30, 150)}
CHEAP = ("bare", "whynan.watch", "bare, again")


class Trainee:
    def __init__(self, size):
        self.model, self.batch = build(size)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)

    def step(self):
        started = time.perf_counter()
        self.model(**self.batch).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.perf_counter() - started


@contextlib.contextmanager
def debug_underflow_overflow(trainee):
    DebugUnderflowOverflow(trainee.model)
    yield
    for module in trainee.model.modules():
        module._forward_hooks.clear()


TOOLS = {
    "bare": lambda trainee: contextlib.nullcontext(),
    "whynan.watch": lambda trainee: whynan.watch(trainee.model, trainee.optimizer, out=None),
    "bare, again": lambda trainee: contextlib.nullcontext(),
    "whynan.trace": lambda trainee: whynan.trace(),
    "detect_anomaly": lambda trainee: torch.autograd.set_detect_anomaly(True),
    "DebugUnderflowOverflow": debug_underflow_overflow,
}


def ratios(size):
    """The bare step's time, and for each tool its median ratio to the bare block of the same round."""
    rounds, few, many = SCHEDULE[size]
    blocks = {name: [] for name in TOOLS}
    for _ in range(rounds):
        trainee = Trainee(size)
        trainee.step()
        for name in TOOLS:
            steps = many if name in CHEAP else few
            with TOOLS[name](trainee):
                trainee.step()  # attaching is paid for once in a run
                blocks[name].append(statistics.fmean(trainee.step() for _ in range(steps)))
    bare = blocks["bare"]
    return statistics.median(bare), {
        name: statistics.median(mine / base for mine, base in zip(times, bare, strict=True))
        for name, times in blocks.items()
    }


def share_in_hooks(size):
    """The time inside `watch`'s own work over the rest of the step, from its first step on. Noise hardly moves it."""
    inside = 0.0

    def timed(harmless):
        def measured(supervisor, *args, **kwargs):
            nonlocal inside
            started = time.perf_counter()
            try:
                return harmless(supervisor, *args, **kwargs)
            finally:
                inside += time.perf_counter() - started

        return measured

    trainee = Trainee(size)
    rounds, _, steps = SCHEDULE[size]
    with patched(Supervisor, "harmless", timed), TOOLS["whynan.watch"](trainee):
        inside = 0.0
        total = sum(trainee.step() for _ in range(rounds * steps))
        return inside / (total - inside)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES))
    torch.set_num_threads(1)
    for size in parser.parse_args().sizes:
        step, costs = ratios(size)
        print(f"{size}: the bare step takes {step * 1000:.1f} ms")
        for name, ratio in list(costs.items())[1:]:
            print(f"  {name:<24}{ratio:6.3f}x")
        print(f"  {'inside the watch hooks':<24}{share_in_hooks(size):7.2%}")
