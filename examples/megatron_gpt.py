"""megatron-core's GPT in bfloat16, whose optimizer calls a NaN step a success.

python examples/megatron_gpt.py                            # the loss turns NaN, and no iteration counts as skipped
python examples/megatron_gpt.py --count                    # the loop skips that step and logs true counts
torchrun --nproc-per-node 2 -m whynan run examples/megatron_gpt.py   # the last rank has no token to predict: 0 / 0
"""

import argparse

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from on_cpu import DEVICE, start_megatron

import whynan

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--count", action="store_true", help="watch the optimizer, and log whynan's counts")
options = parser.parse_args()

start_megatron()
rank, last_rank = torch.distributed.get_rank(), torch.distributed.get_world_size() - 1
torch.manual_seed(0)
precision = {"bf16": True, "params_dtype": torch.bfloat16}
sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 2}
config = TransformerConfig(
    **sizes, **precision, use_cpu_initialization=True, finalize_model_grads_func=finalize_model_grads
)
gpt = Float16Module(config, GPTModel(config, get_gpt_layer_local_spec(), 32, 8).to(DEVICE))
model_chunks = [DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), gpt)]
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-2, **precision), model_chunks)
watch = whynan.watch(torch.nn.ModuleList(model_chunks), optimizer, on_failure="skip") if options.count else None


def forward_step(batches, model):
    tokens, loss_mask = next(batches)
    positions = torch.arange(8, device=DEVICE).expand(4, 8)
    future = torch.ones(1, 1, 8, 8, dtype=torch.bool, device=DEVICE).triu(1)

    def loss_func(losses):
        loss = (losses * loss_mask).sum() / loss_mask.sum()
        return loss, {"lm loss": loss.item()}

    return model(tokens[:, :-1], positions, future, labels=tokens[:, 1:]), loss_func


skipped = 0
for iteration in range(12):
    tokens = ((torch.randint(32, (4, 1)) + torch.arange(9) + rank) % 32).to(DEVICE)
    loss_mask = torch.full((4, 8), float((iteration, rank) != (5, last_rank)), device=DEVICE)
    model_chunks[0].zero_grad_buffer()
    optimizer.zero_grad()
    (logged,) = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter([(tokens, loss_mask)]),
        model=model_chunks,
        num_microbatches=1,
        seq_length=8,
        micro_batch_size=4,
    )
    success, grad_norm, zeros = optimizer.step()
    skipped, nan = (watch.ledger.skipped, watch.ledger.nonfinite_loss) if watch else (skipped + (not success), 0)
    if rank == 0:
        print(f"iteration {iteration + 1:2d} | lm loss: {logged['lm loss']:.4f} | skipped: {skipped} | nan: {nan}")
if watch:
    watch.close()
