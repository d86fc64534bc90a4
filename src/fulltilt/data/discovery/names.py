"""What the names of files and folders say."""

import re
from collections.abc import Container
from functools import lru_cache

from fulltilt.data.terms import SPLITS, Split

SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
LABEL_WORDS = {"label", "labels", "lbl", "lbls", "target", "targets", "y"}
SIDE_WORDS = {"meta", "metadata", "labels", "annotation", "annotations", "manifest", "splits", "lists"}
PERSON_WORDS = {"subject", "user", "participant", "patient", "person", "volunteer", "speaker", "actor", "device"}
INNERMOST_FOLDER = "([^/]+)/[^/]+$"  # for --group and --label-from
_NOTE_WORDS = {"readme", "license", "licence", "description", "changelog", "citation", "submission"}
_WORD = re.compile(r"t10k|idx\d|[a-z]+")
_JOINED_WORDS = re.compile(r"(?<=[a-z])(?=[A-Z])|(?i:(?<=[a-z])(?=image|label|set|data))")


def words_in(name: str) -> list[str]:
    """The lower-case words of a name such as seg_train, TrainImages or testset."""
    return _WORD.findall(_JOINED_WORDS.sub(" ", name).lower())


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def file_of(name: str) -> str:
    return name.rpartition("/")[2]


@lru_cache(maxsize=4096)
def split_named(name: str) -> Split | None:
    """The split that a name or a path mentions. Of several, the last."""
    return next((SPLIT_WORDS[word] for word in reversed(words_in(name)) if word in SPLIT_WORDS), None)


def most_held_out(splits: Container[str]) -> Split:
    """The split to score a model on."""
    return next(split for split in reversed(SPLITS) if split in splits)


def is_note(name: str) -> bool:
    return not _NOTE_WORDS.isdisjoint(words_in(file_of(name)))


def has_ucr_name(name: str) -> bool:
    return bool(re.search(r"_(TRAIN|TEST)\b", file_of(name)))
