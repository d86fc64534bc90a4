import numpy as np
import pytest
from data_sets import inputs_of, names_of, read_splits
from media import levels, write_picture, write_pictures, write_tone

from fulltilt.data.discovery import file_labels
from fulltilt.errors import InputError
from fulltilt.kinds.reading import read_to_predict, read_to_score


def read(folder, names):
    return read_splits(write_pictures(folder, names))


@pytest.mark.parametrize(
    "pattern",
    [
        "{split}/{label}/1.png",
        "download/pets/{split}/{label}/1.png",
        "seg_{split}/seg_{split}/{label}/1.png",
        "{split} set/{label}/day 1/1.png",
        "{label}/{split}/1.png",
    ],
)
@pytest.mark.parametrize("case", [str, str.upper])
def test_splits_are_found_in_the_layouts_people_use(tmp_path, pattern, case):
    names = [pattern.format(split=case(split), label=label) for split in ("train", "valid", "test") for label in "ab"]
    splits = read(tmp_path, names)
    assert levels(splits.train) + levels(splits.val) + levels(splits.test) == list(zip("ababab", range(6), strict=True))
    assert levels(read_to_score(tmp_path, splits.encoding)) == levels(splits.test)
    assert names_of(read_to_predict(tmp_path, splits.encoding)) == [str(tmp_path / name) for name in names[4:]]


@pytest.mark.parametrize(
    "names",
    [
        ["1/x.png", "10/x.png", "2/x.png"],
        ["007/x.png", "=1+1/x.png"],
        ["car/x.png", "train/x.png"],
        ["go/x.png", "test/x.png", "train/x.png"],
        ["bus/red/x.png", "car/old/x.png", "train/steam/x.png"],
    ],
)
@pytest.mark.parametrize("wrapper", ["", "train/", "a/b/"])
def test_labels_are_the_folders_names_even_train(tmp_path, names, wrapper):
    splits = read(tmp_path, [wrapper + name for name in names])
    assert levels(splits.train) == [(name.split("/")[0], level) for level, name in enumerate(names)]
    assert splits.val is splits.test is None


def test_classes_are_matched_by_name_across_splits(tmp_path):
    train = ["train/Cat/1.png", "train/b/1.png", "train/\u00e9/1.png"]
    splits = read(tmp_path, [*train, "val/cat /1.png", "val/e\u0301/1.png", "test/b/more/1.png"])
    assert (levels(splits.val), levels(splits.test)) == ([("Cat", 3), ("\u00e9", 4)], [("b", 5)])


@pytest.mark.parametrize("stray", ["test/9.png", "test/test/9.png", "extra/9.png", "holdout/a/9.png", "train/9.png"])
def test_pictures_without_a_class_are_left_out_and_named(tmp_path, stray, caplog):
    splits = read(tmp_path, ["train/a/1.png", "train/b/1.png", stray])
    assert (levels(splits.train), splits.test) == ([("a", 0), ("b", 1)], None)
    assert f"1 pictures with no label: {stray}" in caplog.text


def test_files_count_by_content_and_the_rest_are_named(tmp_path, caplog):
    write_pictures(
        tmp_path, [".ipynb_checkpoints/1.png", "a/.ipynb_checkpoints/1.png", "a/._1.png", "__MACOSX/a/1.png"]
    )
    (tmp_path / "a/notes.txt").write_text("BMW")
    (tmp_path / "a/Thumbs.db").touch()
    splits = read(tmp_path, ["a/1.PNG", "a/2.Jpeg", "a/3.JPG", "b/4", "b/5.download"])
    assert levels(splits.train) == list(zip("aaabb", range(5), strict=True))
    assert caplog.messages == [f"{tmp_path}: left out 1 other files: a/notes.txt."]


def test_unreadable_files_are_listed_for_training_and_stop_prediction(tmp_path, caplog):
    whole = write_picture(tmp_path / "a/half.jpg", size=(300, 300)).read_bytes()
    (tmp_path / "a/half.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "a/empty.jpg").touch()
    (tmp_path / "a/page.jpg").write_text("<!DOCTYPE html>")
    (tmp_path / "a/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    splits = read(tmp_path, ["a/1.png", "a/z.png", "b/1.png"])
    assert levels(splits.train) == [("a", 0), ("a", 1), ("b", 2)]
    causes = {"half.jpg": "cut off", "empty.jpg": "empty", "page.jpg": "a web page", "phone.HEIC": "a HEIC"}
    for name, cause in causes.items():
        assert f"{name}: it is {cause}" in caplog.text
        for path in (tmp_path, tmp_path / "a" / name):
            with pytest.raises(InputError, match=f"{name}.*it is {cause}"):
                read_to_predict(path, splits.encoding)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "no pictures, clips, IDX files"),
        (["1.png", "2.png"], "no class folders"),
        (["train_images/1.png", "test_images/2.png"], "no class folders"),
        (["val/a/1.png", "val/b/3.png", "test/a/2.png"], "no training split"),
        (["train1/a/1.png", "train2/a/2.png"], "train1 and train2 both look like the train split"),
        (["a/1.png", "b/1.png", "c/1.png"], "3 class folders, over the limit of 2"),
    ],
)
def test_a_folder_without_usable_classes_is_refused(tmp_path, monkeypatch, names, cause):
    monkeypatch.setattr(file_labels, "MAX_CLASSES", 2)
    with pytest.raises(InputError, match=cause):
        read(tmp_path, names)


def test_a_mix_of_pictures_and_clips_needs_a_choice(tmp_path):
    for label in "ab":
        write_tone(tmp_path / label / "1.wav")
    with pytest.raises(InputError, match="--kind image or --kind audio"):
        read(tmp_path, ["a/1.png", "b/1.png"])
    for kind in ("image", "audio"):
        assert read_splits(tmp_path, kind=kind).encoding.kind == kind


def test_idx_files_win_over_a_preview_picture(stripes):
    splits = read(stripes, ["preview.png"])
    assert (splits.encoding.input_shape, len(splits.train), len(splits.test)) == ((1, 8, 8), 200, 31)


@pytest.mark.parametrize(
    ("name", "shape", "train", "test"),
    [("cifar10-small.tar.gz", (3, 32, 32), 500, 100), ("spoken-digits.tar.gz", (1, 40, 72), 192, 30)],
)
def test_real_archives_have_their_published_counts(shared_data, name, shape, train, test):
    splits = read_splits(shared_data / name)
    for samples, count in [(splits.train, train), (splits.test, test)]:
        assert inputs_of(samples).shape == (10 * count, *shape)
        assert np.unique(samples.labels, return_counts=True)[1].tolist() == [count] * 10


@pytest.mark.parametrize("above", ["", "train/"])
def test_runs_are_skipped_and_empty_classes_named(tmp_path, caplog, above):
    write_pictures(tmp_path, [above + name for name in ("a/1.png", "b/1.png", "out/curves.png")])
    (tmp_path / above / "out/run.json").write_text("{}")
    (tmp_path / above / "c").mkdir()
    assert read_splits(tmp_path).train.labels.tolist() == ["a", "b"]
    assert f"1 empty folders: {above}c/." in caplog.text


def test_table_flags_on_a_folder_get_a_warning(tmp_path, caplog):
    read_splits(write_pictures(tmp_path, ["a/1.png", "b/1.png"]), label="x", header=False, ignore=("y",))
    assert "no effect: --label, --no-header, --ignore." in caplog.text
