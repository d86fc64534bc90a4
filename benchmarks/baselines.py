"""Sets `fulltilt train`, with its default settings, beside what an expert would try first with scikit-learn.

A table is split once, with a fifth for the test, and meets boosted trees or, with --balance, a balanced logistic
regression. A folder of photos needs train/ and test/, and meets a logistic regression on the frozen ResNet-18.
It needs pandas and scikit-learn.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas
import torch
from PIL import Image
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fulltilt.kinds.image.resnet import load_pretrained, resnet18
from fulltilt.tasks.pretrained.backbones import RESNET18

Result = tuple[float, float, float]  # our score, theirs, and our seconds


def train(data: Path, figure: str, *flags: object) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as run:
        started = time.perf_counter()
        command = [sys.executable, "-m", "fulltilt", "train", data, "--out", run, *map(str, flags)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(done.stderr)
        return json.loads(Path(run, "run.json").read_text())["scores"]["test"][figure], time.perf_counter() - started


def on_a_table(options: argparse.Namespace, scratch: Path) -> Iterator[Result]:
    table = pandas.read_csv(options.data, sep=None, engine="python")
    if options.at_most is not None:
        table[options.label] = table[options.label] <= options.at_most
    parts = dict(zip(("train", "test"), train_test_split(table, test_size=0.2, random_state=0), strict=True))
    for name, part in parts.items():
        part.to_csv(scratch / f"{name}.csv", index=False)
    inputs = pandas.get_dummies(table.drop(columns=options.label), dtype=float)
    (x, y), (test_x, test_y) = ((inputs.loc[part.index], part[options.label]) for part in parts.values())
    for seed in range(options.seeds):
        flags = ["--label", options.label, "--task", options.task, "--seed", seed]
        if options.balance:
            model = make_pipeline(SimpleImputer(), StandardScaler(), LogisticRegression(class_weight="balanced"))
            theirs = balanced_accuracy_score(test_y, model.fit(x, y).predict(test_x))
            ours, seconds = train(scratch, "balanced_accuracy", *flags, "--balance")
        else:
            is_number = options.task == "regression"
            trees = HistGradientBoostingRegressor if is_number else HistGradientBoostingClassifier
            theirs = trees(random_state=seed).fit(x, y).score(test_x, test_y)
            ours, seconds = train(scratch, "r2" if is_number else "accuracy", *flags)
        yield ours, theirs, seconds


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
        ours, seconds = train(scratch, "accuracy", "--pretrained", "--seed", seed)
        yield ours, model.score(test_x, test_y), seconds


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
    parser.add_argument("--label", default="target")
    parser.add_argument("--task", choices=["classification", "regression"], default="classification")
    parser.add_argument("--at-most", type=float, help="Predict whether the label is at most this.")
    parser.add_argument("--balance", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs, seconds = zip(
            *(on_photos if options.data.is_dir() else on_a_table)(options, Path(scratch)), strict=True
        )
    for name, scores in [("fulltilt", ours), ("scikit-learn", theirs)]:
        print(f"{name:<12}  {statistics.mean(scores):.4f}  ({', '.join(f'{score:.4f}' for score in scores)})")
    print(f"The longest command took {max(seconds):.0f} s.")


if __name__ == "__main__":
    main()
