"""Sets `fulltilt train --pretrained` beside a logistic regression on the frozen ResNet-18.

The folder has train/ and test/. The training photos are drawn anew for each seed. It needs scikit-learn.
"""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from accuracy import train
from PIL import Image
from sklearn.linear_model import LogisticRegression

from fulltilt.kinds.image.resnet import load_pretrained, resnet18
from fulltilt.tasks.pretrained.backbones import RESNET18

Result = tuple[float, float, float]  # our score, theirs, and our seconds


def on_photos(options: argparse.Namespace, scratch: Path) -> Iterator[Result]:
    load_pretrained(body := resnet18((3, 224, 224), 2).eval(), None)
    tested = sorted(options.data.glob("test/*/*"))
    test_x, test_y = features_of(body[:-1], tested), [file.parent.name for file in tested]
    classes = [sorted(folder.iterdir()) for folder in sorted((options.data / "train").iterdir())]
    shutil.copytree(options.data / "test", scratch / "test")
    for seed in range(options.seeds):
        random, each = np.random.default_rng(seed), options.photos // len(classes)
        chosen = [files[place] for files in classes for place in random.permutation(len(files))[:each]]
        shutil.rmtree(scratch / "train", ignore_errors=True)
        for file in chosen:
            (folder := scratch / "train" / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)
        model = LogisticRegression(max_iter=2000).fit(
            features_of(body[:-1], chosen), [file.parent.name for file in chosen]
        )
        scores, seconds = train(scratch, "--pretrained", "--seed", seed)
        yield scores["test"]["accuracy"], model.score(test_x, test_y), seconds


@torch.no_grad()
def features_of(body: torch.nn.Module, files: list[Path]) -> np.ndarray:
    """As the weights expect: the central 224 pixels of a shorter side of 235, and ImageNet's statistics."""

    def prepared(file: Path) -> np.ndarray:
        picture = Image.open(file).convert("RGB")
        (width, height), half = picture.size, min(picture.size) * 224 / 235 / 2
        box = width / 2 - half, height / 2 - half, width / 2 + half, height / 2 + half
        return (np.asarray(picture.resize((224, 224), Image.Resampling.BICUBIC, box)) - RESNET18.mean) / RESNET18.std

    batches = (np.float32([prepared(file) for file in files[at : at + 32]]) for at in range(0, len(files), 32))
    return torch.cat([body(torch.from_numpy(batch).permute(0, 3, 1, 2)) for batch in batches]).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--photos", type=int, default=100, help="How many to train on.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs, seconds = zip(*on_photos(options, Path(scratch)), strict=True)
    for name, scores in [("fulltilt", ours), ("scikit-learn", theirs)]:
        print(f"{name:<12}  {statistics.mean(scores):.4f}  ({', '.join(f'{score:.4f}' for score in scores)})")
    print(f"The longest command took {max(seconds):.1f} s.")


if __name__ == "__main__":
    main()
