"""Times small models beside tuned PyTorch, as they train, act or generate text, and prints Markdown tables.

Tuned PyTorch has fused Adam, and the faster of one thread and all. `accelerate` is the same loop with the model
accelerated, or with the whole update if that is a function. JAX and transformers are used where they are installed.
"""

import argparse
import importlib.util
import math
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from machine import describe_machine, print_row
from small_models import SUPERVISED, UPDATES, adam, descend, perceptron
from training import summarise

import fulltilt as ft

THREADS = torch.get_num_threads()
ONE_THREAD, PYTORCH = "PyTorch on one thread", "PyTorch"
WAYS = ("TrainStep", "accelerate", "jax.jit")
WARM_UP, FEWEST_ROUNDS, SECONDS_PER_TURN = 4, 5, 0.03
LANGUAGE_MODEL, NEW_TOKENS = "distilbert/distilgpt2", 32

Step = Callable[[], Any]


def trainer(name: str, way: str) -> Step | None:
    """A function that takes a step and returns its loss, if there is one for this way. All start from the same seed."""
    torch.manual_seed(0)
    if name in UPDATES:
        return None if way in ("TrainStep", "jax.jit") else ft.accelerate(UPDATES[name](), enabled=way == "accelerate")
    build, batch, loss_fn = SUPERVISED[name]
    model, (x, y) = build(), batch()
    if way == "jax.jit":
        if not importlib.util.find_spec("jax"):
            return None
        import small_jax

        return small_jax.trainer(name, model, x, y) if name in small_jax.LOSSES else None
    optimizer = adam(model)
    if way == "TrainStep":
        return partial(ft.TrainStep(model, loss_fn, optimizer), x, y)
    ft.accelerate(model, enabled=way == "accelerate")
    return lambda: descend(optimizer, loss_fn(model(x), y))


def actor(way: str) -> Step:
    torch.manual_seed(0)
    policy, observation = perceptron(17, 64, 64, 6, activation=torch.nn.Tanh).eval(), torch.randn(1, 17)
    ft.accelerate(policy, enabled=way == "accelerate")
    return torch.no_grad()(lambda: policy(observation).argmax().item())


def writer(way: str) -> Step:
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    logging.disable_progress_bar()
    model = ft.accelerate(AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL), enabled=way == "accelerate")
    tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    prompt = tokenizer("The quickest way to train a small model is", return_tensors="pt")
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return partial(model.generate, **prompt, **lengths, do_sample=False, pad_token_id=tokenizer.eos_token_id)


def warm_up(steps: dict[str, Step]) -> None:
    """Also makes sure that all do the same work."""
    results = {}
    for way, step in steps.items():
        torch.manual_seed(1)
        *_, last = [step() for _ in range(WARM_UP)]
        results[way] = float(last.sum() if hasattr(last, "sum") else last)
    if not all(math.isclose(result, results[PYTORCH], rel_tol=1e-3) for result in results.values()):
        raise RuntimeError(f"The results differ after {WARM_UP} steps: {results}")


def take_turn(way: str, step: Step) -> float:
    """The mean seconds of a step."""
    torch.set_num_threads(1 if way == ONE_THREAD else THREADS)
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS_PER_TURN:
        step()
        count += 1
    torch.set_num_threads(THREADS)
    return elapsed / count


def race(make: Callable[[str], Step | None], ways: tuple[str, ...], seconds: float) -> tuple[float, dict[str, float]]:
    """Tuned PyTorch's median seconds, and each way's speed-up. They take turns, so a noisy machine slows them alike."""
    steps = {way: step for way in (PYTORCH, ONE_THREAD, *ways) if (step := make(way)) is not None}
    warm_up(steps)
    turns: dict[str, list[float]] = {way: [] for way in steps}
    rounds, end = 0, time.perf_counter() + seconds
    while rounds < FEWEST_ROUNDS or time.perf_counter() < end:
        rounds += 1
        # In a new order each round, since each inherits the caches and the spinning threads of the one before.
        for way in random.Random(rounds).sample(list(steps), len(steps)):
            turns[way].append(take_turn(way, steps[way]))
    medians = {way: statistics.median(times) for way, times in turns.items()}
    tuned = min(medians.pop(PYTORCH), medians.pop(ONE_THREAD))
    return tuned, {way: tuned / median for way, median in medians.items()}


def print_training(names: list[str], seconds: float) -> None:
    print_row("Training step", "PyTorch, ms", *WAYS, heading=True)
    rows = []
    for name in names:
        tuned, speedups = race(partial(trainer, name), WAYS, seconds)
        print_row(name, f"{1e3 * tuned:.3f}", *(f"{speedups[way]:.2f}x" if way in speedups else "" for way in WAYS))
        rows.append(speedups)
    print()
    for title, way, group in (
        ("TrainStep", "TrainStep", SUPERVISED),
        ("accelerate(model)", "accelerate", SUPERVISED),
        ("accelerate(function)", "accelerate", UPDATES),
    ):
        if ratios := [row[way] for name, row in zip(names, rows, strict=True) if name in group]:
            print(f"- {title}: {summarise(ratios)}.")
    print()


def print_inference(names: list[str], seconds: float) -> None:
    print_row("Without gradients", "PyTorch, ms", "accelerate", heading=True)
    for name in names:
        title, make = INFERENCE[name]
        try:
            tuned, speedups = race(make, ("accelerate",), seconds)
        except (ImportError, OSError):
            print_row(title, f"needs transformers and {LANGUAGE_MODEL}", "")
        else:
            print_row(title, f"{1e3 * tuned:.3f}", f"{speedups['accelerate']:.2f}x")


INFERENCE = {"acting": ("acting at batch 1", actor), "generate": (f"generate(), {NEW_TOKENS} tokens", writer)}


def main() -> None:
    everything = [*SUPERVISED, *UPDATES, *INFERENCE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: all of {', '.join(everything)}")
    parser.add_argument("--seconds", type=float, default=5.0, help="for each model (default: %(default)s)")
    options = parser.parse_args()
    if unknown := set(options.models) - set(everything):
        parser.error(f"no model is called {', '.join(unknown)}")
    print(describe_machine(), end="\n\n")
    names = options.models or everything
    if trained := [name for name in names if name not in INFERENCE]:
        print_training(trained, options.seconds)
    if others := [name for name in names if name in INFERENCE]:
        print_inference(others, options.seconds)


if __name__ == "__main__":
    main()
