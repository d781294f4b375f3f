"""Pretrain a small DeBERTa under Trainer with float16 weights. The first update spoils them. Trainer logs a loss of 0,
ends normally, and keeps only poisoned checkpoints.

whynan run examples/deberta_trainer.py              # names the optimizer, before anything is saved
whynan run examples/deberta_trainer.py --float32    # the advised change: it trains

The report behind this example never found its NaN; this is one mechanism with the same symptoms. Its `--eps 1e6` makes
no NaN and stops all learning. `--mask-rate 0.005` gives batches with no masked token, whose loss is NaN.
"""

import argparse

import torch
from transformers import DebertaV2Config, DebertaV2ForMaskedLM, Trainer, TrainingArguments, set_seed

import whynan

VOCABULARY, LENGTH, MASK = 32, 16, 1

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--float32", action="store_true", help="keep the weights in float32")
parser.add_argument("--eps", type=float, default=1e-8)
parser.add_argument("--mask-rate", type=float, default=0.15)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--resume", metavar="CHECKPOINT")
options = parser.parse_args()


def masked(sentences):
    tokens = torch.stack(sentences)
    hidden = torch.rand(tokens.shape) < options.mask_rate
    return {"input_ids": tokens.masked_fill(hidden, MASK), "labels": tokens.masked_fill(~hidden, -100)}


set_seed(0)
sentences = list(torch.randint(2, VOCABULARY, (512, 1)).expand(-1, LENGTH))  # each repeats one word
config = DebertaV2Config(
    vocab_size=VOCABULARY,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    max_position_embeddings=LENGTH,
    relative_attention=True,
    pos_att_type=["c2p", "p2c"],
)
model = DebertaV2ForMaskedLM(config)
if not options.float32:
    model.half()

arguments = TrainingArguments(
    "deberta-out",
    max_steps=options.steps,
    per_device_train_batch_size=16,
    learning_rate=5e-3,
    adam_epsilon=options.eps,
    optim="adamw_torch",
    logging_steps=10,
    save_steps=20,
    save_total_limit=2,
    disable_tqdm=True,
    report_to=[],
)
trainer = Trainer(model, arguments, data_collator=masked, train_dataset=sentences)
with whynan.emulate():  # float16 matmuls on a CPU at float32 speed; it changes nothing on a GPU
    trainer.train(options.resume)
