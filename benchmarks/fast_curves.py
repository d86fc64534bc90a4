"""Fine-tunes MiniLM and trains a small GPT, in float32 and in the precision "fast", and compares their losses.

A third run, in float32 with another seed, shows how much losses differ anyway. The text is Python's language reference,
which comes with Python: MiniLM learns which topic a paragraph is from, and the GPT learns the next byte.
It needs transformers, and downloads the weights.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from machine import describe_machine, print_row
from matplotlib.figure import Figure
from torch import Tensor, nn

import fulltilt as ft

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = (
    "attribute-access",
    "compound",
    "debugger",
    "formatstrings",
    "string-methods",
    "types",
    "typesseq",
    "execmodel",
)
RUNS = {"float32": ("float32", 0), "fast": ("fast", 0), "float32, another seed": ("float32", 1)}
WINDOW = 10  # steps that are averaged

Lesson = tuple[nn.Module, float, Iterator[dict[str, Tensor]]]  # the model, its learning rate and its batches


def minilm() -> Lesson:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    samples = [(text, label) for label, name in enumerate(TOPICS) for text in topics[name].split("\n\n")]

    def batches() -> Iterator[dict[str, Tensor]]:
        while True:
            texts, labels = zip(*(samples[i] for i in torch.randint(len(samples), (16,))), strict=True)
            tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=48, return_tensors="pt")
            yield {**tokens, "labels": torch.tensor(labels)}

    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=len(TOPICS))
    return model, 5e-5, batches()


def small_gpt() -> Lesson:
    windows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, 128, 1)
    batches = (windows[torch.randint(len(windows), (8,))] for _ in range(10**9))
    config = transformers.GPT2Config(vocab_size=256, n_positions=128, n_embd=256, n_layer=4, n_head=4)
    return transformers.GPT2LMHeadModel(config), 5e-4, ({"input_ids": ids, "labels": ids} for ids in batches)


def train(lesson: Lesson, precision: str, steps: int) -> Tensor:
    model, rate, batches = lesson
    ft.accelerate(model, precision=precision).train()
    optimizer, losses = torch.optim.AdamW(model.parameters(), rate, fused=True), []
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.01, total_iters=30)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(**next(batches)).loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        warm_up.step()
        losses.append(loss.item())
    return torch.tensor(losses).unfold(0, WINDOW, 1).mean(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--chart", type=Path, metavar="FILE.png")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(describe_machine(), end="\n\n")
    print_row("Model", "Last loss", "Last loss, fast", "Largest gap to fast", "To another seed", heading=True)
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    lessons = {"MiniLM, fine-tuned": minilm, "A GPT of 4 layers": small_gpt}
    for (title, make), axes in zip(lessons.items(), figure.subplots(1, 2), strict=True):
        curves = []
        for precision, seed in RUNS.values():
            torch.manual_seed(seed)
            curves.append(train(make(), precision, options.steps))
        exact, fast, other = curves
        gaps = (f"{(curve - exact).abs().max():.1e}" for curve in (fast, other))
        print_row(title, f"{exact[-1]:.4f}", f"{fast[-1]:.4f}", *gaps)
        styles = (
            {"linewidth": 3, "alpha": 0.6},
            {"color": "black", "linestyle": "--", "linewidth": 1},
            {"color": "0.75"},
        )
        for label, curve, style in zip(RUNS, curves, styles, strict=True):
            axes.plot(range(WINDOW, options.steps + 1), curve, label=label, **style)
        axes.set(title=title, xlabel="Step", ylabel=f"Loss, mean of {WINDOW} steps")
        axes.legend(frameon=False)
    if options.chart:
        figure.savefig(options.chart, dpi=100)


if __name__ == "__main__":
    main()
