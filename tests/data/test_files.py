import os

import pytest

from fulltilt.data.discovery.folder import Folder
from fulltilt.data.discovery.names import split_named


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", ["train", "Training ", "seg_train", "TrainSet", "trainset", "train2017", "test_rig_TRAIN.tsv"]),
        ("val", ["val", "VALID", "validation-set", "dev"]),
        ("test", ["test", "Testing", "t10k-images", "ECG200_TEST.tsv"]),
        (None, ["contest", "trainers", "oval", "invalid", "cats", ""]),
    ],
)
def test_splits_are_named_by_whole_words(split, names):
    assert [split_named(name) for name in names] == [split] * len(names)


def test_litter_is_skipped_at_every_depth(tmp_path):
    litter = [".DS_Store", "._a.jpg", "Thumbs.db", "Desktop.ini", "__MACOSX/a.jpg", ".ipynb_checkpoints/a.png", "~$a"]
    kept = ["a.png", "b/a.png", "b/c/a.png", "c.png"]
    for name in kept + [prefix + name for prefix in ("", "b/", "b/c/") for name in litter]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert Folder(tmp_path).names == kept


@pytest.mark.skipif(os.name == "nt", reason="needs links and named pipes")
def test_links_are_followed_but_never_in_a_loop(tmp_path):
    data, elsewhere = tmp_path / "data", tmp_path / "elsewhere"
    for folder in (data, elsewhere):
        folder.mkdir()
        (folder / "file").touch()
    for name, target in [("linked", elsewhere), ("self", data), ("up", tmp_path), ("broken", "gone"), ("knot", "knot")]:
        (data / name).symlink_to(target)
    (elsewhere / "back").symlink_to(data)
    os.mkfifo(data / "pipe")
    assert Folder(data).names == ["broken", "file", "knot", "linked/file"]
