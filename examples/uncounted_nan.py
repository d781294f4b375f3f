"""A Megatron-DeepSpeed style loop whose log shows no loss, yet counts no skipped and no NaN iteration.

python examples/uncounted_nan.py > train.log               # `lm loss` vanishes, and both counts stay at 0
whynan check train.log                                     # sees the gap in the log
whynan run examples/uncounted_nan.py                       # a batch with no token to predict: 0 / 0
whynan run examples/uncounted_nan.py --guard-empty-batch   # trains
python examples/uncounted_nan.py --count                   # the loop skips such steps and logs true counts

The report that this follows never found what made its NaN. An empty loss mask gives the same log. With
`check_grad_overflow` off, as bfloat16 was in earlier releases, DeepSpeed applies the step and says that all is well.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from on_cpu import start_deepspeed
from torch import nn

import whynan

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--guard-empty-batch", action="store_true", help="the advised change")
parser.add_argument("--count", action="store_true", help="watch the engine, and log whynan's counts")
parser.add_argument("--steps", type=int, default=20)
options, _ = parser.parse_known_args()  # the deepspeed launcher adds --local_rank

deepspeed = start_deepspeed()
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 64))
config = {
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-2, "torch_adam": True}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 100_000},
    "bf16": {"enabled": True, "check_grad_overflow": False},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
watch = whynan.watch(engine, on_failure="skip") if options.count else None

for step in range(options.steps):
    tokens = ((torch.randint(64, (4, 1)) + torch.arange(17)) % 64).to(engine.device)
    loss_mask = torch.full((4, 16), float(step != 7), device=engine.device)  # one batch is all padding
    losses = F.cross_entropy(engine(tokens[:, :-1]).float().transpose(1, 2), tokens[:, 1:], reduction="none")
    count = loss_mask.sum().clamp(min=1) if options.guard_empty_batch else loss_mask.sum()
    loss = (losses * loss_mask).sum() / count
    engine.backward(loss)
    engine.step()

    skipped, nan = (watch.ledger.skipped, watch.ledger.nonfinite_loss) if watch else (engine.skipped_steps, 0)
    shown = f" lm loss: {loss.item():.6E} |" if math.isfinite(loss.item()) else ""
    print(
        f" iteration {step + 1:8d}/{options.steps:8d} | learning rate: 1.000E-02 |{shown} loss scale: 1.0 |"
        f" number of skipped iterations: {skipped:3d} | number of nan iterations: {nan:3d} |"
    )
