"""Fine-tunes two pretrained models without dropout, in PyTorch and on fulltilt, and compares the losses step by step.

A third run, in float64, shows how far rounding alone takes PyTorch's own losses.

It needs timm, transformers and accelerate, and downloads the weights. The text model runs in Hugging Face's Trainer, on
padded batches of changing length.
"""

import argparse
import random
import tempfile
from collections.abc import Callable

import timm
import torch
import torch.nn.functional as F
import transformers
from machine import describe_machine, print_row
from torch import nn

import fulltilt as ft

TEXT_MODEL, IMAGE_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "resnet50.a1_in1k"
TOPICS = ("rain wind cloud storm sun frost snow mild", "goal match team coach score league win referee")
FILLERS = "the a and of today was very quite it we saw then again"

Prepare = Callable[[nn.Module], nn.Module]


def tune_text(prepare: Prepare, steps: int) -> list[float]:
    tokenizer, dice = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL), random.Random(0)
    samples = []
    for index in range(8 * steps):
        words = dice.choices(f"{TOPICS[index % 2]} {FILLERS}".split(), k=dice.randint(3, 90))
        samples.append({**tokenizer(" ".join(words)), "label": index % 2})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        TEXT_MODEL, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        settings = transformers.TrainingArguments(folder, max_steps=steps, logging_steps=1, use_cpu=True, **quiet)
        trainer = transformers.Trainer(
            prepare(model), settings, transformers.DataCollatorWithPadding(tokenizer), samples
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def tune_images(prepare: Prepare, steps: int) -> list[float]:
    model = prepare(timm.create_model(IMAGE_MODEL, pretrained=True, num_classes=4))
    optimizer, losses = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9), []
    patterns = F.interpolate(torch.randn(4, 3, 6, 6), 96, mode="bicubic")
    for _ in range(steps):
        y = torch.randint(4, (8,))
        x = patterns[y] + 0.5 * torch.randn(8, 3, 96, 96)
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x.to(next(model.parameters()).dtype)), y)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    steps = parser.parse_args().steps
    transformers.logging.set_verbosity_error()
    print(describe_machine(), end="\n\n")
    pairs = {"fulltilt from PyTorch": (1, 0), "fulltilt from float64": (1, 2), "PyTorch from float64": (0, 2)}
    print_row("Model", "First loss", "Last loss", *pairs, heading=True)
    for name, tune in ((TEXT_MODEL, tune_text), (IMAGE_MODEL, tune_images)):
        curves = []
        for prepare in (nn.Module.float, ft.accelerate, nn.Module.double):
            torch.manual_seed(0)
            curves.append(torch.tensor(tune(prepare, steps), dtype=torch.float64))
        distances = (f"{(curves[a] - curves[b]).abs().max():.1e}" for a, b in pairs.values())
        print_row(name, f"{curves[0][0]:.3f}", f"{curves[0][-1]:.3f}", *distances)


if __name__ == "__main__":
    main()
