"""Times whole calls of `fit`, against a bare loop of TrainStep, and hand-written loops on arrays and JPEG files."""

import argparse
import contextlib
import io
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from machine import describe_machine, print_row
from networks import NETWORKS
from PIL import Image
from small_models import SUPERVISED, descend
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import fulltilt as ft

STEPS, SMALL_BATCHES, SMALL_EPOCHS = 200, 500, 4
PHOTOS, PHOTO_BATCH = 3072, 32
PHOTO_SIZE = (500, 375)  # ImageNet's most common


class Photos(Dataset[tuple[Tensor, int]]):
    """Decodes a file, and resizes a random crop of it."""

    def __init__(self, files: list[Path], side: int) -> None:
        self.files, self.side = files, side

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        left, top = random.randrange(200), random.randrange(75)
        with Image.open(self.files[index]) as photo:
            crop = photo.resize((self.side, self.side), Image.Resampling.BILINEAR, (left, top, left + 300, top + 300))
        return torch.from_numpy(np.array(crop)).permute(2, 0, 1) / 255, index % 10


def write_photos(folder: Path) -> list[Path]:
    files, dice = [folder / f"{index}.jpg" for index in range(PHOTOS)], np.random.default_rng(0)
    for file in files:
        Image.fromarray(dice.integers(256, size=(60, 80, 3), dtype=np.uint8)).resize(PHOTO_SIZE).save(file, quality=90)
    return files


def median_seconds(ways: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """They take turns, in a new order each round, after one round to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for number in range(rounds + 1):
        for name in random.Random(number).sample(list(ways), len(ways)):
            start = time.perf_counter()
            with contextlib.redirect_stderr(io.StringIO()):
                ways[name]()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(found[1:]) for name, found in seconds.items()}


def on_arrays(name: str, steps: int, rounds: int) -> None:
    build, (batch, *sample) = NETWORKS[name]
    x, y = torch.randn(100 * batch, *sample), torch.randint(10, (100 * batch,))

    def bare_loop() -> None:
        step = ft.TrainStep(model := build(), F.cross_entropy, torch.optim.Adam(model.parameters()))
        batches = list(zip(x.split(batch), y.split(batch), strict=True))
        for number in range(steps):
            step(*batches[number % len(batches)])

    fit = partial(ft.fit, train=(x, y), steps=steps, batch_size=batch, device="cpu")
    bare, ours = median_seconds({"bare": bare_loop, "fit": lambda: fit(build())}, rounds).values()
    print(f"{name}, {steps} steps: TrainStep {bare:.2f} s, fit {ours:.2f} s, {bare / ours:.1%} of its speed.\n")


def on_small_arrays(name: str, rounds: int) -> None:
    build, batch, loss_fn = SUPERVISED[name]
    size, cores = len(batch()[0]), torch.get_num_threads()
    x, y = map(torch.cat, zip(*(batch() for _ in range(SMALL_BATCHES)), strict=True))

    def by_hand(threads: int, fused: bool) -> None:
        torch.set_num_threads(threads)
        optimizer = torch.optim.Adam((model := build()).parameters(), fused=fused)
        for _ in range(SMALL_EPOCHS):
            for rows in torch.randperm(len(x)).split(size):
                descend(optimizer, loss_fn(model(x[rows]), y[rows]))
        torch.set_num_threads(cores)

    ways = {"plain": partial(by_hand, cores, False)}
    ways |= {f"fused on {threads}": partial(by_hand, threads, True) for threads in (1, cores)}
    ways["fit"] = lambda: ft.fit(build(), (x, y), loss=loss_fn, epochs=SMALL_EPOCHS, batch_size=size, device="cpu")
    plain, *tuned, ours = median_seconds(ways, rounds).values()
    print_row(name, *(f"{each:.2f}" for each in (plain, min(tuned), ours)), f"{min(tuned) / ours:.2f}x")


def on_photos(name: str, files: list[Path], rounds: int) -> None:
    build, (*_, side) = NETWORKS[name]
    photos = Photos(files, side)

    def loader(processes: int) -> DataLoader[tuple[Tensor, int]]:
        return DataLoader(photos, PHOTO_BATCH, shuffle=True, num_workers=processes)

    def by_hand(processes: int, accelerated: bool) -> None:
        model = ft.accelerate(build()) if accelerated else build().to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for x, y in loader(processes):
            optimizer.zero_grad()
            F.cross_entropy(model(x.contiguous(memory_format=torch.channels_last)), y).backward()
            optimizer.step()

    cores, fit = torch.get_num_threads(), partial(ft.fit, device="cpu")
    counts = (0, cores)
    ways = {f"{fast} {count}": partial(by_hand, count, fast) for fast in (False, True) for count in counts}
    ways["Dataset"] = lambda: fit(build(), photos, batch_size=PHOTO_BATCH)
    ways["DataLoader"] = lambda: fit(build(), loader(cores))
    seconds = median_seconds(ways, rounds)
    best = [min(seconds[f"{fast} {count}"] for count in counts) for fast in (False, True)]
    print_row(name, *(f"{value:.2f}" for value in (*best, seconds["Dataset"], seconds["DataLoader"])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["resnet20"], help="for the photos, from networks.py")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(describe_machine(), end="\n\n")
    on_arrays("deep-mnist", STEPS, 3 * options.rounds)
    print_row("Model", "Plain loop, s", "Tuned loop, s", "fit, s", "Speed-up over the tuned loop", heading=True)
    for name in ("mlp", "mixture-density", "critic"):
        on_small_arrays(name, options.rounds)
    print()
    columns = "PyTorch's loop, s", "That loop with accelerate, s", "fit on the Dataset, s", "fit on a DataLoader, s"
    print_row("Network", *columns, heading=True)
    with tempfile.TemporaryDirectory() as folder:
        files = write_photos(Path(folder))
        for name in options.networks:
            on_photos(name, files, options.rounds)


if __name__ == "__main__":
    main()
