"""T5 in float16 under DeepSpeed, which has no autocast: every weight and activation is float16.

whynan run examples/t5_deepspeed.py                       # names the feed-forward layer, and saves a plan
whynan run --on-failure repair examples/t5_deepspeed.py   # repairs it and trains
whynan run --plan whynan-out/step-0/plan.json examples/t5_deepspeed.py --zero 3

Nothing is downloaded: a small T5's feed-forward weights are multiplied until its activations leave float16, as those
of a checkpoint pretrained in bfloat16 do.
"""

import argparse

import torch
from on_cpu import start_deepspeed
from transformers import T5Config, T5ForConditionalGeneration

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--zero", type=int, default=2, help="the ZeRO stage")
parser.add_argument("--steps", type=int, default=12)
options, _ = parser.parse_known_args()  # the deepspeed launcher adds --local_rank

deepspeed = start_deepspeed()
torch.manual_seed(0)
sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
model = T5ForConditionalGeneration(T5Config(**sizes, feed_forward_proj="gated-gelu", decoder_start_token_id=0))
with torch.no_grad():
    feed_forward = model.encoder.block[0].layer[1].DenseReluDense
    for projection in (feed_forward.wi_0, feed_forward.wi_1):
        projection.weight *= 200

config = {
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-2, "torch_adam": True}},
    "zero_optimization": {"stage": options.zero, "reduce_bucket_size": 100_000},
    "fp16": {"enabled": True, "initial_scale_power": 7},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
tokens = torch.randint(2, 64, (4, 12)).to(engine.device)

for step in range(options.steps):
    loss = engine(input_ids=tokens, labels=tokens, use_cache=False).loss
    engine.backward(loss)
    engine.step()
    print(f"step {step} loss {loss.item():.4f} in {model.lm_head.weight.dtype}")
