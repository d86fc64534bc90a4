"""From a path that the user gave to samples. The one place that chooses a reader."""

import logging
from pathlib import Path

from fulltilt.data.idx import read_images
from fulltilt.data.idx_folder import IdxFolder
from fulltilt.data.samples import Array, Samples, Splits

logger = logging.getLogger(__name__)


def read_splits(path: Path) -> Splits:
    """Everything in a data set, for training."""
    folder = IdxFolder(path)
    train = folder.samples("train")
    val, test = (folder.samples(split) if folder.has(split) else None for split in ("val", "test"))
    return Splits("image", train, val, test)


def read_test_samples(path: Path) -> Samples:
    """The labelled samples to score a model on."""
    folder = IdxFolder(path)
    return folder.samples(_split_to_score(folder, path))


def read_inputs(path: Path) -> tuple[list[str], Array]:
    """The inputs in a file, or in a folder's test split, with a name for each. Needs no labels."""
    if path.is_dir():
        folder = IdxFolder(path)
        path, inputs = folder.images(_split_to_score(folder, path))
    else:
        inputs = read_images(path)
    return [f"{path}[{index}]" for index in range(len(inputs))], inputs


def _split_to_score(folder: IdxFolder, path: Path) -> str:
    split = next(split for split in ("test", "val", "train") if folder.has(split))
    if split != "test":
        logger.warning("%s has no test split, so its %s split is used.", path, split)
    return split
