"""Times all of `fit`, or of `fulltilt train`, on an NVIDIA GPU against hand-written loops that keep their data there.

All train deep-mnist with Adam on made-up data of MNIST's size, and validate after each epoch. The loops read their
losses only then. The goals for `fit` are twice the eager loop's speed, and no less than the compiled loop's.
"""

import argparse
import contextlib
import io
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from gpu import PyTorchStep
from gpu_report import SKIPPED
from machine import print_row
from networks import NETWORKS
from torch import Tensor

import fulltilt as ft

PEERS = ("eager", "tuned", "compiled")
GOALS = {"eager": 2.0, "compiled": 1.0}
SPLITS, BATCH, RATE = {"train": 60_000, "val": 10_000}, 50, 1e-3
LEAST_ACCURACY = 0.95

Pair = tuple[Tensor, Tensor]
build = NETWORKS["deep-mnist"].build


def made_up_digits() -> dict[str, np.ndarray]:
    """Noise, in which a brighter row gives the class away."""
    dice, arrays = np.random.default_rng(0), {}
    for split, count in SPLITS.items():
        x, y = dice.integers(160, size=(count, 28, 28), dtype=np.uint8), dice.integers(10, size=count)
        x[np.arange(count), 4 + 2 * y] += 90
        arrays |= {f"x_{split}": x, f"y_{split}": y}
    return arrays


def as_pairs(arrays: dict[str, np.ndarray]) -> list[Pair]:
    return [
        ((torch.from_numpy(arrays[f"x_{split}"])[:, None] - 80.0) / 50, torch.from_numpy(arrays[f"y_{split}"]))
        for split in SPLITS
    ]


def by_hand(step: PyTorchStep, train: Pair, val: Pair, epochs: int) -> float:
    """Returns the last validation accuracy."""
    (x, y), (val_x, val_y) = ((step.laid_out(inputs.cuda()), labels.cuda()) for inputs, labels in (train, val))
    torch.backends.cudnn.benchmark = step.is_tuned
    for _ in range(epochs):
        train_loss, val_loss, correct = torch.zeros(3, device="cuda")
        step.model.train()
        for rows in torch.randperm(len(x), device="cuda").split(BATCH):
            train_loss += step(x[rows], y[rows])
        step.model.eval()
        with torch.no_grad():
            for inputs, labels in zip(val_x.split(BATCH), val_y.split(BATCH), strict=True):
                loss, output = step.score(inputs, labels)
                val_loss += loss
                correct += (output.argmax(1) == labels).sum()
        print(train_loss.item(), val_loss.item(), accuracy := correct.item() / len(val_y), file=sys.stderr)
    torch.backends.cudnn.benchmark = False
    return accuracy


def calls(epochs: int) -> dict[str, Callable[[], float]]:
    """A loop keeps its model from round to round, and so compiles only while warming up. `fit` starts afresh."""
    train, val = as_pairs(made_up_digits())

    def fit() -> float:
        history = ft.fit(build(), train, val, epochs=epochs, batch_size=BATCH, device="cuda:0")
        return history.epochs[-1].val_accuracy

    loops = {way: partial(by_hand, PyTorchStep(build().cuda(), way, RATE), train, val, epochs) for way in PEERS}
    return loops | {"fit": fit}


def commands(epochs: int, folder: Path) -> dict[str, Callable[[], float]]:
    """Whole processes, from their start to their stored weights."""
    np.savez(data := folder / "digits.npz", **made_up_digits())

    def run(*arguments: object) -> float:
        command = [sys.executable, *map(str, arguments), "--epochs", str(epochs)]
        printed = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
        return float(printed.partition("%")[0].split()[-1]) / 100

    recipe = "--model", "deep-mnist", "--lr", RATE, "--batch-size", BATCH, "--device", "cuda:0"
    scripts = {way: partial(run, Path(__file__).resolve(), "--as-script", way, data) for way in PEERS}
    return scripts | {"fulltilt train": partial(run, "-m", "fulltilt", "train", data, *recipe)}


def as_script(way: str, data: str, epochs: int) -> None:
    step = PyTorchStep(build().cuda(), way, RATE)
    print(f"{by_hand(step, *as_pairs(np.load(data)), epochs):.2%}")
    torch.save(step.model.state_dict(), "weights.pt")


def race(ways: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Prints the seconds of a first run and the median of the later ones, and returns the last way's speed-ups."""
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for number in range(rounds + 1):
        for name in random.Random(number).sample(list(ways), len(ways)):
            started = time.perf_counter()
            with contextlib.redirect_stderr(io.StringIO()):
                accuracy = ways[name]()
            seconds[name].append(time.perf_counter() - started)
            if accuracy < LEAST_ACCURACY:
                raise SystemExit(f"{name} reached only {accuracy:.1%}.")
    medians = {name: statistics.median(later) for name, (_, *later) in seconds.items()}
    *_, ours = ways
    print_row("Way", "First run, s", "Later runs, s", f"Speed-up of {ours}", heading=True)
    for name, median in medians.items():
        print_row(name, f"{seconds[name][0]:.2f}", f"{median:.2f}", f"{median / medians[ours]:.2f}x")
    return {name: median / medians[ours] for name, median in medians.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", action="store_true", help="time `fulltilt train` against whole scripts")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--as-script", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print(f"Skipped the GPU benchmark: torch {torch.__version__} sees no CUDA device.")
        raise SystemExit(SKIPPED)
    if options.as_script:
        as_script(*options.as_script, options.epochs)
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, float32, {options.epochs} epochs\n")
    if options.command:
        with tempfile.TemporaryDirectory() as folder:
            race(commands(options.epochs, Path(folder)), options.rounds)
        return
    speed_ups = race(calls(options.epochs), options.rounds)
    if missed := [f"{goal:g}x the {way} loop" for way, goal in GOALS.items() if speed_ups[way] < goal]:
        raise SystemExit(f"fit fell short of {' and of '.join(missed)}.")


if __name__ == "__main__":
    main()
