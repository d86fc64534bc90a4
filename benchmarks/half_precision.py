"""Fine-tunes SmolLM2-135M with LoRA, in the bfloat16 that transformers loads it in, and compares steps and losses.

The text is Python's language reference, which comes with Python.
It needs transformers and peft, and downloads the weights.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import peft
import torch
import transformers
from machine import describe_machine, print_row
from torch import Tensor

import fulltilt as ft

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def trainer(is_accelerated: bool, **loading: object) -> Callable[[Tensor], tuple[float, float]]:
    """A function that takes a step, and returns its seconds and its loss."""
    torch.manual_seed(0)
    adapters = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(NAME, **loading), adapters).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 2e-4, fused=True)
    model = ft.accelerate(model) if is_accelerated else model

    def step(tokens: Tensor) -> tuple[float, float]:
        start = time.perf_counter()
        optimizer.zero_grad()
        (loss := model(input_ids=tokens, labels=tokens).loss).backward()
        optimizer.step()
        return time.perf_counter() - start, loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=64, help="in each of a batch's two samples")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    text = transformers.AutoTokenizer.from_pretrained(NAME)(topics["compound"], return_tensors="pt").input_ids
    batches = text[0, : options.steps * 2 * options.tokens].view(options.steps, 2, -1)
    field = {
        "PyTorch in float32": trainer(False, dtype=torch.float32),
        "PyTorch in bfloat16": trainer(False),
        "fulltilt in bfloat16": trainer(True),
    }
    results = torch.tensor([[step(tokens) for step in field.values()] for tokens in batches], dtype=torch.float64)
    print(describe_machine(), end="\n\n")
    print_row("Way", "Step, s", "Loss from float32's, mean", "Largest", heading=True)
    for name, (seconds, losses) in zip(field, results.permute(1, 2, 0), strict=True):
        gaps = (losses - results[:, 0, 1]).abs()
        print_row(name, f"{statistics.median(seconds[1:].tolist()):.2f}", f"{gaps.mean():.4f}", f"{gaps.max():.4f}")


if __name__ == "__main__":
    main()
