"""Times `fulltilt train` on MNIST beside the same job as a tuned PyTorch script, each as a whole command."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS, BATCH_SIZE, RATE = 3000, 50, 1e-4


def train_in_pytorch(folder: Path, steps: int) -> None:
    import torch
    import torch.nn.functional as F

    from fulltilt.data.hints import Hints
    from fulltilt.kinds.image.networks import deep_mnist
    from fulltilt.kinds.reading import read_to_train

    splits = read_to_train(folder, Hints()).splits

    def tensors(split: str) -> tuple[torch.Tensor, torch.Tensor]:
        samples = splits[split]
        images = (torch.tensor(samples.inputs) / 255 - 0.1307) / 0.3081
        return images.contiguous(memory_format=torch.channels_last), torch.tensor(samples.labels.astype("int64"))

    torch.manual_seed(0)
    model = deep_mnist((1, 28, 28), 10).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    images, labels = tensors("train")
    order = torch.cat([torch.randperm(len(images)) for _ in range(1 + steps * BATCH_SIZE // len(images))])
    for batch in order.split(BATCH_SIZE)[:steps]:
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    images, labels = tensors("test")
    with torch.no_grad():
        found = torch.cat([model.eval()(batch).argmax(1) for batch in images.split(200)])
    print(f"Test accuracy {(found == labels).float().mean():.2%}")


def timed(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with MNIST's four IDX files")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--pytorch", action="store_true", help="only run the PyTorch script")
    options = parser.parse_args()
    if options.pytorch:
        return train_in_pytorch(options.folder, options.steps)
    with tempfile.TemporaryDirectory() as scratch:
        flags = ["--model", "deep-mnist", "--steps", options.steps, "--batch-size", BATCH_SIZE, "--lr", RATE]
        ours = timed(
            "-m", "fulltilt", "train", options.folder, *flags, "--precision=float32", "--out", Path(scratch) / "run"
        )
    theirs = timed(__file__, options.folder, "--pytorch", "--steps", options.steps)
    print(f"fulltilt {ours:.1f} s, tuned PyTorch {theirs:.1f} s: {theirs / ours:.2f}x")
    return None


if __name__ == "__main__":
    main()
