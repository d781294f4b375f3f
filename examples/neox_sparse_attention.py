"""A GPT-NeoX-style model with a relative position bias and block-local attention, under DeepSpeed ZeRO 1 in float16.
Every step overflows, and the loss scale falls to 1. With dense attention it trains.

whynan run examples/neox_sparse_attention.py                  # a block of padding under a -inf mask
whynan run examples/neox_sparse_attention.py --mask lowest    # finfo.min plus the bias rounds to -inf
whynan run examples/neox_sparse_attention.py --keep-self      # the change that whynan advises; it cures both
whynan run examples/neox_sparse_attention.py --dense          # the control

The report behind this example never found its cause; these are two mechanisms with the same symptoms.
"""

import argparse

import torch
from on_cpu import start_deepspeed
from torch import nn

VOCABULARY, LENGTH, WIDTH, HEADS, BLOCK = 32, 16, 32, 2, 4

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--mask", choices=["inf", "lowest"], default="inf", help="what is added to a hidden score")
parser.add_argument("--dense", action="store_true", help="attend to all earlier tokens")
parser.add_argument("--keep-self", action="store_true", help="let every position, padding too, attend to itself")
parser.add_argument("--steps", type=int, default=30)
options, _ = parser.parse_known_args()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query_key_value, self.dense = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        # Softmax ignores a shift, so nothing keeps a learned bias near 0. This one has drifted.
        self.position_bias = nn.Embedding.from_pretrained(torch.randn(LENGTH, HEADS) - 20, freeze=False)

    def forward(self, hidden, real):
        query, key, value = self.query_key_value(hidden).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        place = torch.arange(LENGTH, device=hidden.device)
        distance = place[:, None] - place
        visible = (distance >= 0) & real[:, None, None, :]
        if not options.dense:
            visible = visible & (place[:, None] // BLOCK == place // BLOCK)
        if options.keep_self:
            visible = visible | (distance == 0)
        lowest = -torch.inf if options.mask == "inf" else torch.finfo(hidden.dtype).min
        mask = torch.zeros_like(visible, dtype=hidden.dtype).masked_fill(~visible, lowest)
        scores = query @ key.mT / query.shape[-1] ** 0.5 + self.position_bias(distance.abs()).permute(2, 0, 1)
        scores = scores + mask
        weights = scores.softmax(-1)
        return self.dense((weights @ value).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        hidden = hidden + self.attention(self.norm(hidden), tokens > 0) + self.mlp(self.norm(hidden))
        scored = tokens[:, 1:] > 0
        return nn.functional.cross_entropy(self.head(hidden)[:, :-1][scored].float(), tokens[:, 1:][scored])


def batch():
    """Sequences that count upward, padded on the right with 0."""
    tokens = (torch.randint(VOCABULARY, (8, 1)) + torch.arange(LENGTH)) % (VOCABULARY - 1) + 1
    return tokens * (torch.arange(LENGTH) < torch.randint(6, LENGTH + 1, (8, 1)))


deepspeed = start_deepspeed()
torch.manual_seed(0)
model = Model()
config = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-2, "torch_adam": True}},
    "fp16": {"enabled": True, "initial_scale_power": 10, "hysteresis": 1, "min_loss_scale": 1},
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 100_000},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
assert model.head.weight.dtype == torch.float16

for step in range(options.steps):
    loss = engine(batch().to(engine.device))
    engine.backward(loss)
    engine.step()
    print(f"step {step} loss {loss.item():.4f} scale {engine.optimizer.loss_scale:g}")
