"""Peak resident memory of a training run, bare and under whynan, each in a process of its own. Linux only.

python benchmarks/memory.py
"""

import multiprocessing
import os
import resource

import torch
import turns
from cost import plain, trace

TOOLS = {"bare": turns.bare, "bare, again": turns.bare, "whynan.watch": turns.watch, "whynan.trace": trace}


def peak(tool):
    torch.set_num_threads(1)
    step, watched = plain("mid")
    with TOOLS[tool](watched):
        for _ in range(6):
            step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    # glibc otherwise keeps freed tensors in its heap, and two bare runs differ by more than whynan adds.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = dict(zip(TOOLS, pool.map(peak, TOOLS, chunksize=1), strict=True))
    for tool, size in peaks.items():
        print(f"{tool:<14}{size:7.0f} MiB {size / peaks['bare']:7.3f}x")
