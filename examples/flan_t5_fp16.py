"""Fine-tune google/flan-t5-small under float16 autocast. Its loss is NaN from the first step.

whynan run examples/flan_t5_fp16.py                        # names the overflow
whynan run --on-failure repair examples/flan_t5_fp16.py    # repairs it and trains
"""

import argparse

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import whynan

PAIRS = [
    ("Translate to German: The house is wonderful.", "Das Haus ist wunderbar."),
    ("Translate to German: I would like a cup of tea.", "Ich hätte gern eine Tasse Tee."),
    ("Is this review positive or negative? The plot made no sense at all.", "negative"),
    ("Answer the question: which planet is closest to the sun?", "Mercury"),
    ("Summarize: The meeting was moved to Friday because half of the team was travelling.", "Meeting moved to Friday."),
    ("Translate to French: The train leaves at noon.", "Le train part à midi."),
    ("Is this review positive or negative? A warm and clever film.", "positive"),
    ("Answer the question: how many legs does a spider have?", "eight"),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20)
steps = parser.parse_args().steps

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained("google/flan-t5-small")
model = AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small").to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
scaler = torch.amp.GradScaler(device, init_scale=128.0)

with whynan.emulate():  # float16 matmuls on a CPU at float32 speed; it changes nothing on a GPU
    for step in range(steps):
        prompts, answers = zip(*PAIRS[step % 2 :: 2], strict=True)
        batch = tokenizer(list(prompts), text_target=list(answers), padding=True, return_tensors="pt").to(device)
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        with torch.autocast(device, torch.float16):
            loss = model(**batch).loss
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        print(f"step {step} loss {loss.item():.4f}")
