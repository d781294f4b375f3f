"""Trainer on DeepSpeed, for the deepspeed launcher. Rank 1 takes the logarithm of 0 at step 1."""

import argparse

import torch
from transformers import Trainer, TrainingArguments

from examples.on_cpu import start_deepspeed


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x):
        is_due = options.local_rank == 1 and trainer.state.global_step == 1
        output = self.layer(x.to(self.layer.weight.dtype))
        return {"loss": (output + torch.full_like(output, not is_due).log()).square().mean()}


parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
options = parser.parse_args()
start_deepspeed()
config = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
    "bf16": {"enabled": True},
}
arguments = TrainingArguments(
    "out", max_steps=4, gradient_accumulation_steps=2, save_steps=2, disable_tqdm=True, deepspeed=config
)
trainer = Trainer(Regression(), arguments, train_dataset=[{"x": x} for x in torch.randn(128, 4)])
trainer.train()
weight = trainer.model.layer.weight
print(f"{weight.dtype}, finite {bool(weight.isfinite().all())}", flush=True)
