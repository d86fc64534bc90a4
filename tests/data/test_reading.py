import gzip
import shutil

import numpy as np
import pytest
from data_sets import inputs_of, read_splits

from fulltilt.errors import InputError
from fulltilt.kinds.reading import read_to_predict, read_to_score


@pytest.mark.parametrize(
    "pattern",
    [
        "{split}-{role}-idx{rank}-ubyte",
        "{split}-{role}.idx{rank}-ubyte",
        "{split}-{role}-idx{rank}-ubyte (1).gz",
        "emnist-digits-{split}-{role}-idx{rank}-ubyte.gz",
        "MNIST/raw/{split}-{role}-idx{rank}-ubyte",
        "{split}-{role}-idx{rank}-ubyte/{split}-{role}-idx{rank}-ubyte",
        "{split}/{role}.idx",
        "{split}{role}.bin",
        "{split}.idx{rank}",
    ],
)
@pytest.mark.parametrize("case", [str, str.upper])
def test_files_are_found_under_the_names_people_give_them(tmp_path, write_idx, pattern, case):
    for split, count in [("train", 5), ("val", 4), ("test", 3)]:
        for role, shape in [("images", (count, 2, 2)), ("labels", (count,))]:
            name = case(pattern.format(split=split, role=role, rank=len(shape)))
            write_idx(tmp_path / name, np.arange(np.prod(shape), dtype=np.uint8).reshape(shape) % 2)
    splits = read_splits(tmp_path)
    assert (len(splits.train), len(splits.val), len(splits.test)) == (5, 4, 3)


def test_litter_and_unpacked_copies_change_nothing(stripes):
    before = read_splits(stripes)
    images = stripes / "train-images-idx3-ubyte.gz"
    images.with_suffix("").write_bytes(gzip.decompress(images.read_bytes()))
    for name in [".DS_Store", "._train-images-idx3-ubyte", "train-images-idx3-ubyte.md5", "labels.txt"]:
        (stripes / name).write_text("litter")
    np.testing.assert_array_equal(inputs_of(read_splits(stripes).train), inputs_of(before.train))


def test_two_data_sets_in_one_folder_are_refused(stripes, write_split):
    write_split(stripes, "other-train", 200, seed=1)
    with pytest.raises(InputError, match="both look like the train images, but they differ"):
        read_splits(stripes)


def test_unequal_counts_name_both_files(stripes, write_idx):
    write_idx(stripes / "t10k-labels-idx1-ubyte.gz", np.zeros(30, np.uint8))
    with pytest.raises(InputError, match=r"t10k-images.* 31 images .*t10k-labels.* 30 labels"):
        read_splits(stripes)


def test_a_missing_label_file_stops_training_but_not_prediction(stripes):
    encoding = read_splits(stripes).encoding
    (stripes / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(InputError, match="no test labels"):
        read_splits(stripes)
    assert len(read_to_predict(stripes, encoding)) == 31


def test_scoring_another_split_than_test_is_announced(tmp_path, write_split, caplog):
    write_split(tmp_path, "train", 9)
    assert len(read_to_score(tmp_path, read_splits(tmp_path).encoding)) == 9
    assert "no test split" in caplog.text


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "no such folder"), (".", "no pictures, clips"), ("a", "is empty")]
)
def test_a_path_without_data_is_refused(tmp_path, name, cause):
    (tmp_path / "a").touch()
    with pytest.raises(InputError, match=cause):
        read_splits(tmp_path / name)


def test_real_mnist_has_its_published_labels(mnist):
    splits = read_splits(mnist)
    assert inputs_of(splits.train).shape == (60000, 1, 28, 28)
    assert splits.train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert np.bincount(splits.test.labels).tolist() == [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]


@pytest.fixture
def tables(tmp_path):
    folder = tmp_path / "tables"
    folder.mkdir()
    for name, count in [("Train.CSV", 12), ("validation.csv", 6), ("test.csv", 4)]:
        (folder / name).write_text("x,label\n" + "".join(f"{i / 2},{'ab'[i % 2]}\n" for i in range(count)))
    for name in ("README.txt", "sample_submission.csv", "plot.png", "._test.csv"):
        (folder / name).write_text("litter")
    return folder


def test_tables_are_found_in_a_folder_or_an_archive(tables, tmp_path):
    archive = tmp_path / shutil.make_archive(tmp_path / "set", "zip", tmp_path, "tables")
    for path in (tables, archive):
        splits = read_splits(path)
        assert (len(splits.train), len(splits.val), len(splits.test)) == (12, 6, 4)
    assert read_to_predict(archive, splits.encoding).source.startswith(str(archive))


def test_a_test_table_without_labels_is_only_for_prediction(tables, caplog):
    (tables / "test.csv").write_text("x\n1.5\n2.5\n")
    splits = read_splits(tables)
    assert splits.test is None
    assert "not used as the test split" in caplog.text
    assert inputs_of(read_to_predict(tables, splits.encoding)).tolist() == [[1.5], [2.5]]


def test_two_training_tables_are_refused(tables):
    shutil.copy(tables / "Train.CSV", tables / "train_old.csv")
    with pytest.raises(InputError, match=r"several files.*Train\.CSV, train_old\.csv"):
        read_splits(tables)


def test_a_format_that_is_not_read_is_named(tmp_path):
    (tmp_path / "a.pkl").touch()
    with pytest.raises(InputError, match=r"pickle files \(\.pkl\) are not read"):
        read_splits(tmp_path / "a.pkl")
