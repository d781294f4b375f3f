"""Step time of `watch` over the bare step under DDP and ZeRO 2, interleaved in one run, one thread a rank.

python benchmarks/distributed.py [--ranks 2] [--size mid] [ddp] [zero2]

The ranks talk over gloo on this machine. With fewer cores than ranks the figures mean little.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from models import SIZES, build

import whynan

# Rounds, and steps in each block.
SCHEDULE = {"mid": (8, 6), "tiny": (12, 50)}


def ddp(model, batch):
    wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), 1e-4)

    def step():
        wrapped(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, (wrapped, optimizer)


def zero2(model, batch):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would take minutes to compile
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    config = {
        "train_micro_batch_size_per_gpu": len(batch["input_ids"]),
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5_000_000},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

    def step():
        engine.backward(engine(**batch).loss)
        engine.step()

    return step, (engine,)


STACKS = {"ddp": ddp, "zero2": zero2}


def block(step, steps, watched=None):
    """The mean time of a step, for all the ranks."""
    with whynan.watch(*watched, out=None) if watched else contextlib.nullcontext() as watch:
        step()  # attaching is paid for once in a run
        dist.barrier()
        started = time.perf_counter()
        for _ in range(steps):
            step()
        dist.barrier()
        elapsed = time.perf_counter() - started
    if watch and (watch.ledger.applied != steps + 1 or watch.report.status != "healthy"):
        raise RuntimeError(f"watch did not follow every step:\n{watch.report}")
    return elapsed / steps


def measure(rank, options, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(options.ranks))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=options.ranks)
    rounds, steps = SCHEDULE[options.size]
    for name in options.stacks:
        step, watched = STACKS[name](*build(options.size))
        times = [[block(step, steps, tool) for tool in (None, watched, None)] for _ in range(options.rounds or rounds)]
        bare = statistics.median(before for before, _, _ in times)
        cost = statistics.median(2 * mine / (before + after) for before, mine, after in times)
        noise = statistics.median(after / before for before, _, after in times)
        if rank == 0:
            print(f"{name}, {options.size}, {options.ranks} ranks: the bare step takes {bare * 1000:.1f} ms")
            print(f"  {'whynan.watch':<24}{cost:6.3f}x\n  {'bare, again':<24}{noise:6.3f}x", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stacks", nargs="*", default=list(STACKS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--size", choices=SIZES, default="mid")
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    if unknown := set(options.stacks) - set(STACKS):
        parser.error(f"choose from {', '.join(STACKS)}, not {', '.join(unknown)}")
    os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (options, folder), nprocs=options.ranks)
