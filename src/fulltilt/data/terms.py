"""The words that all of data/ shares."""

from typing import Any, Literal

from numpy.typing import NDArray

Array = NDArray[Any]
Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
SPLIT_NOUNS: dict[Split, str] = {"train": "training", "val": "validation", "test": "test"}
SCORED_NOUNS = {"test": "test", "folds": "cross-validated", "val": "validation", "train": "training"}
MAX_CLASSES = 10_000


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
