"""Pretrained models in float16: KL from float32 after `.half()`, with stock loading, with a plan, and exported.

python benchmarks/repair_models.py [--export] [MODEL...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import whynan

MODELS = [
    "google/flan-t5-small",
    "google/flan-t5-base",
    "google/flan-t5-large",
    "google-t5/t5-base",
    "google-t5/t5-large",
]
# None of this is in the text that `whynan fix` solves or verifies on.
UNSEEN = [
    (
        "summarize: The town council met on Tuesday to decide what should become of the old water tower. Some members "
        "wanted it pulled down before winter, since pieces of the roof have already fallen into the car park. Others "
        "argued that it is the only landmark that can be seen from the motorway. After three hours the council agreed "
        "to pay for a survey and to vote again in March.",
        "The council put off its decision on the water tower until a survey has been done.",
    ),
    (
        "translate English to German: The library opens at nine, but the reading room stays closed until the heating "
        "has been repaired.",
        "Die Bibliothek öffnet um neun, aber der Lesesaal bleibt geschlossen, bis die Heizung repariert ist.",
    ),
    (
        "question: Why do leaves change colour in autumn? context: As the days shorten, trees stop making chlorophyll. "
        "The yellow and orange pigments that it had hidden then show through.",
        "Trees stop making chlorophyll, so other pigments show through.",
    ),
    (
        "A cyclist rides 18 km in 45 minutes. Give her speed in km per hour, and explain each step.",
        "45 minutes is 0.75 hours. 18 divided by 0.75 is 24. She rides at 24 km per hour.",
    ),
    (
        "translate English to French: We would like a table for four near the window, please.",
        "Nous voudrions une table pour quatre près de la fenêtre, s'il vous plaît.",
    ),
    (
        "Write a polite note that asks a colleague to return a stapler.",
        "Could I have my stapler back when you are done?",
    ),
]


def run_fix(name, folder, export):
    """The wall time and peak memory of the whole command, in a process of its own."""
    command = [sys.executable, "-m", "whynan", "fix", name, "--save-plan", folder / "plan.json"]
    start = time.perf_counter()
    process = subprocess.Popen(command + ["--export", folder / "export"] * export, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"whynan fix {name} failed: its report is above")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def load(name, dtype):
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=dtype)


def log_probabilities(model, batches):
    with torch.no_grad(), whynan.emulate():
        return torch.cat([model(**batch).logits[0] for batch in batches]).double().log_softmax(-1)


def measure(name, export):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batches = [tokenizer(prompt, text_target=answer, return_tensors="pt") for prompt, answer in UNSEEN]

    def kl(model):
        return f"{(truth.exp() * (truth - log_probabilities(model, batches))).sum(-1).mean():.1e}"

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        seconds, gigabytes = run_fix(name, folder, export)
        plan, model = whynan.Plan.load(folder / "plan.json"), load(name, torch.float32)
        truth = log_probabilities(model, batches)
        bare = kl(model.half())
        with plan.apply(model):
            planned = kl(model)
        model = load(name, torch.float16)
        weights = list(model.parameters())
        kept = sum(w.numel() for w in weights if w.dtype == torch.float32) / sum(w.numel() for w in weights)
        stock = f"{kl(model)}, {kept:.0%}"
        exported = kl(load(folder / "export", torch.float16).half()) if export else "not run"
    share = plan.report.measurements["float32_weight_share"]
    return [name, bare, stock, f"{planned}, {share:.0%}", exported, f"{seconds:.0f} s", f"{gigabytes:.1f} GB"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--export", action="store_true", help="also export, which adds to the time")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print("| Model | `.half()` | `dtype=float16`, float32 weights | Plan, float32 weights | Export | `fix` | Memory |")
    print("|---" * 7 + "|")
    for name in arguments.models:
        print("|", " | ".join(measure(name, arguments.export)), "|", flush=True)
    print(f"\n{torch.get_num_threads()} threads, load {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
