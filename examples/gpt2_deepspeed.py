"""GPT-2 in float16 under ZeRO 2 with CPU offload: "Function 'LogSoftmaxBackward0' returned nan values".

python examples/gpt2_deepspeed.py                        # the error, as it was reported
whynan run examples/gpt2_deepspeed.py                    # a routine overflow, which anomaly mode made fatal
whynan run examples/gpt2_deepspeed.py --no-anomaly-mode  # the scale settles, and the model trains
"""

import argparse

import torch
import torch.nn.functional as F
from on_cpu import start_deepspeed
from transformers import GPT2Config, GPT2LMHeadModel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--no-anomaly-mode", action="store_true", help="the advised change")
parser.add_argument("--cpu-adam", action="store_true", help="use DeepSpeed's own Adam, which it compiles first")
parser.add_argument("--lr", type=float, default=0.015)
parser.add_argument("--steps", type=int, default=30)
options, _ = parser.parse_known_args()  # the deepspeed launcher adds --local_rank

deepspeed = start_deepspeed()
torch.autograd.set_detect_anomaly(not options.no_anomaly_mode)
torch.manual_seed(0)
sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 16, "vocab_size": 64}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).half()
config = {
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "Adam", "params": {"lr": options.lr, "torch_adam": not options.cpu_adam}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 100_000},
    "zero_force_ds_cpu_optimizer": False,
    "gradient_clipping": 1.0,
    "fp16": {"enabled": True, "loss_scale": 0, "initial_scale_power": 20, "hysteresis": 2, "min_loss_scale": 1},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

for step in range(options.steps):
    tokens = ((torch.randint(64, (4, 1)) + torch.arange(16)) % 64).to(engine.device)
    logits = engine(tokens).logits
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    engine.backward(loss)
    engine.step()
    print(f"step {step} loss {loss.item():.4f} in {loss.dtype} at scale {engine.optimizer.loss_scale:.0f}")
