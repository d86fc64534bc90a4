"""Races `fulltilt train` against an ordinary tuned PyTorch script, each as a whole command, for several lengths.

The folder has train/ and test/, with a subfolder of small pictures of one size for each class.
"""

import argparse
import sys
import time
from pathlib import Path

BATCH_SIZE, PEAK_RATE, SHIFT = 64, 3e-3, 3


def train_in_pytorch(folder: Path, epochs: int) -> float:
    """A small VGG with batch norm, channels-last, fused AdamW, one cycle, smoothing, and augmentation by the batch."""
    import numpy as np
    import torch
    import torch.nn.functional as F
    from PIL import Image
    from torch import nn

    classes = sorted(each.name for each in (folder / "train").iterdir())

    def read(split: str) -> tuple[torch.Tensor, torch.Tensor]:
        files = sorted(folder.glob(f"{split}/*/*"))
        pixels = torch.from_numpy(np.stack([Image.open(file).convert("RGB") for file in files]))
        return pixels.permute(0, 3, 1, 2) / 64 - 2, torch.tensor([classes.index(file.parent.name) for file in files])

    torch.manual_seed(0)
    (x, y), model = read("train"), nn.Sequential()
    for narrow, wide in [(3, 32), (32, 64), (64, 128)]:
        for inputs in (narrow, wide):
            model.extend([nn.Conv2d(inputs, wide, 3, padding=1, bias=False), nn.BatchNorm2d(wide), nn.ReLU(True)])
        model.append(nn.MaxPool2d(2))
    model.extend([nn.Flatten(), nn.Dropout(0.2), nn.Linear(model(x[:2])[0].numel(), len(classes))])
    optimizer = torch.optim.AdamW(model.to(memory_format=torch.channels_last).parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, epochs * -(-len(x) // BATCH_SIZE))
    padded, (height, width) = F.pad(x, [SHIFT] * 4, "reflect"), x.shape[2:]
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(BATCH_SIZE):
            top, left = torch.randint(2 * SHIFT + 1, (2,)).tolist()
            batch = padded[rows, :, top : top + height, left : left + width]
            batch[::2] = batch[::2].flip(3)
            optimizer.zero_grad()
            scores = model(batch.contiguous(memory_format=torch.channels_last))
            F.cross_entropy(scores, y[rows], label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
    x, y = read("test")
    with torch.no_grad():
        return float((torch.cat([model.eval()(batch).argmax(1) for batch in x.split(200)]) == y).float().mean())


def draw(curves: dict[str, list[tuple[int, float, float]]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(7, 3.8), layout="constrained")).subplots()
    for (name, points), colour in zip(curves.items(), ("#1f5fa8", "#d9822b"), strict=True):
        axes.plot(*zip(*(point[1:] for point in points), strict=True), "o-", color=colour, label=name)
        for epochs, *place in points:
            axes.annotate(f"{epochs} epochs", place, (6, -11), textcoords="offset points", color=colour, fontsize=8)
    axes.set(xlabel="Seconds for the whole command", ylabel="Test accuracy, %", xlim=0)
    axes.margins(0.1)
    axes.set_title(title, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, nargs="+", default=[3, 6, 12, 24])
    parser.add_argument("--chart", type=Path, metavar="FILE.png")
    parser.add_argument("--pytorch", action="store_true", help="Only run the PyTorch script, and print its accuracy.")
    options = parser.parse_args()
    if options.pytorch:
        return print(train_in_pytorch(options.folder, *options.epochs))
    from accuracy import run, train
    from machine import describe_machine, print_row

    print(describe_machine(), end="\n\n")
    print_row("Epochs", "fulltilt, s", "Its accuracy", "PyTorch, s", "Its accuracy", heading=True)
    ours, theirs = [], []
    for epochs in options.epochs:
        scores, seconds = train(options.folder, "--epochs", epochs)
        ours.append((epochs, seconds, 100 * scores["test"]["accuracy"]))
        started = time.perf_counter()
        accuracy = float(run(sys.executable, __file__, options.folder, "--pytorch", "--epochs", epochs))
        theirs.append((epochs, time.perf_counter() - started, 100 * accuracy))
        print_row(str(epochs), *(cell for *_, s, a in (ours[-1], theirs[-1]) for cell in (f"{s:.0f}", f"{a:.1f}%")))
    if options.chart:
        curves = {"fulltilt train": ours, "An ordinary tuned PyTorch script": theirs}
        draw(curves, f"{options.folder.name}\n{describe_machine()}", options.chart)
    return None


if __name__ == "__main__":
    main()
