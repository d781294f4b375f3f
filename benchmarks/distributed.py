"""Step time of `watch` over the bare step under DDP and ZeRO 2, interleaved in one run, one thread a rank.

python benchmarks/distributed.py [--ranks 2] [--size mid] [--steps 21] [ddp] [zero2]

The ranks talk over gloo on this machine. With fewer cores than ranks the figures mean little.
"""

import argparse
import functools
import os

import torch
import turns
from models import SIZES, build, training_step


def ddp(size):
    model, batch = build(size)
    return training_step(torch.nn.parallel.DistributedDataParallel(model), batch)


def zero2(size):
    import deepspeed

    model, batch = build(size)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would take minutes to compile
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    config = {
        "train_micro_batch_size_per_gpu": len(batch["input_ids"]),
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5_000_000},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

    def step():
        loss = engine(**batch).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step, (engine,)


STACKS = {"ddp": ddp, "zero2": zero2}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stacks", nargs="*", default=list(STACKS))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--size", choices=SIZES, default="mid")
    parser.add_argument("--steps", type=int, default=21)
    options = parser.parse_args()
    if unknown := set(options.stacks) - set(STACKS):
        parser.error(f"choose from {', '.join(STACKS)}, not {', '.join(unknown)}")
    os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")
    tools = {"whynan.watch": (turns.watch, options.steps), "bare, again": (turns.bare, options.steps // 2)}
    for name in options.stacks:
        with turns.two_teams(functools.partial(STACKS[name], options.size), options.ranks) as teams:
            turns.report(f"{name}, {options.size}, {options.ranks} ranks", teams, tools)
