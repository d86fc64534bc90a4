"""Data sets in the formats that they are published in."""

import logging

import h5py
import numpy as np
import pillow_heif
import pyarrow
import pytest
from data_sets import inputs_of, read_splits, reloaded
from PIL import Image
from pyarrow import parquet
from scipy.sparse import csc_array

from fulltilt.data.formats import arrays as files
from fulltilt.data.formats.pictures import read_picture
from fulltilt.errors import FulltiltError, InputError
from fulltilt.kinds.reading import read_to_predict, read_to_score

VALUES = np.random.default_rng(0).normal(size=(40, 2)).round(4)
LABELS = ["tall", "low, wide"] * 20


def check_plants(samples):
    np.testing.assert_array_equal(samples.take(slice(None))[:, :2], VALUES.astype(np.float32))
    assert samples.labels.tolist() == LABELS


@pytest.mark.parametrize("row", ["{a},{b},'{label}'", '{a} , {b}, "{label}" % a remark', "{{0 {a}, 1 {b}{sparse}}}"])
def test_arff(tmp_path, row):
    head = (
        "% plants\n@RELATION p\n@attribute 'leaf size' real\n@ATTRIBUTE b\tnumeric\n@attribute class{tall,'low, wide'}"
    )
    rows = [
        row.format(a=a, b=b, label=label, sparse="" if label == "tall" else f", 2 '{label}'")
        for (a, b), label in zip(VALUES, LABELS, strict=True)
    ]
    (tmp_path / "p.arff").write_text("\n".join([head, "@data", *rows]))
    splits = read_splits(tmp_path)
    check_plants(splits.train)
    check_plants(read_to_score(tmp_path / "p.arff", splits.encoding))
    assert splits.encoding.origin.features[0].name == "leaf size"


def test_parquet(tmp_path, caplog):
    columns = {"a": VALUES[:, 0], "b": VALUES[:, 1], "boxes": [[[1]]] * 40, "gap": [None, 1, 2, 5] * 10}
    parquet.write_table(
        pyarrow.table(columns | {"label": pyarrow.array(LABELS).dictionary_encode()}), tmp_path / "p.parquet"
    )
    splits = read_splits(tmp_path / "p.parquet")
    check_plants(splits.train)
    check_plants(read_to_score(tmp_path / "p.parquet", splits.encoding))
    np.testing.assert_array_equal(splits.train.take(slice(4))[:, 2], [np.nan, 1, 2, 5])
    assert "left out the column 'boxes'" in caplog.text
    (tmp_path / "p.parquet").write_bytes(b"PAR1 cut off")
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        read_splits(tmp_path / "p.parquet")


def plant_rows(end=""):
    return "".join(f'"{label}",{a},{b}{end}\n' for (a, b), label in zip(VALUES, LABELS, strict=True))


@pytest.mark.parametrize("end", [";", ",;", ";;; "])
def test_lines_that_end_in_a_semicolon(tmp_path, end):
    (tmp_path / "p.txt").write_text(plant_rows(end))
    check_plants(read_splits(tmp_path / "p.txt", label="1", header=False).train)


@pytest.mark.parametrize("name", ["", "plants.data"])
def test_a_uci_data_file_has_its_test_file(tmp_path, name):
    (tmp_path / "plants.data").write_text(plant_rows())
    (tmp_path / "plants.test").write_text("|1x3 Cross validator\n" + plant_rows().replace('",', '.",'))
    check_plants(read_splits(tmp_path / name, label="1", header=False).test)


@pytest.mark.parametrize("has_header", [False, True])
def test_pixels_in_a_table(tmp_path, has_header):
    pixels = np.random.default_rng(0).integers(256, size=(30, 1, 6, 6))
    pixels[:, :, 0] = 0
    header = ",".join(["label", *(f"pixel{place}" for place in range(36))]) * has_header
    rows = np.c_[np.arange(30) % 3, pixels.reshape(30, -1)]
    np.savetxt(tmp_path / "train.csv", rows, "%d", ",", header=header, comments="")
    np.savetxt(tmp_path / "new.csv", rows[:, 1:], "%d", ",", header=header.removeprefix("label,"), comments="")
    splits = read_splits(tmp_path / "train.csv", kind="image")
    encoding = reloaded(splits.encoding)
    for samples in (splits.train, read_to_score(tmp_path, encoding), read_to_predict(tmp_path / "new.csv", encoding)):
        np.testing.assert_array_equal(inputs_of(samples), pixels)
    assert splits.train.labels.tolist() == [0, 1, 2] * 10


@pytest.mark.parametrize(
    ("train", "test", "names", "coarse"),
    [
        (["data_batch_1", "data_batch_2"], "test_batch", "batches.meta.txt", 0),
        (["train"], "test", "fine_label_names.txt", 1),
    ],
)
def test_cifars_batches(tmp_path, train, test, names, coarse):
    pixels = np.random.default_rng(0).integers(256, size=(4, 3, 32, 32))
    records = np.c_[np.zeros((4, coarse)), [1, 0, 0, 1], pixels.reshape(4, -1)].astype(np.uint8)
    for name in (*train, test):
        records.tofile(tmp_path / f"{name}.bin")
    (tmp_path / names).write_text("kite\nboat\n\n")
    splits = read_splits(tmp_path)
    assert splits.train.labels.tolist() == ["boat", "kite", "kite", "boat"] * len(train)
    np.testing.assert_array_equal(inputs_of(read_to_score(tmp_path, splits.encoding)), pixels)
    (tmp_path / f"{train[0]}.bin").write_bytes(records.tobytes()[:-1])
    with pytest.raises(InputError, match="cut off"):
        read_splits(tmp_path)


def test_a_phones_photo_is_read_upright(tmp_path):
    pixels, tags = np.zeros((64, 96, 3), np.uint8), Image.Exif()
    pixels[:, :48], tags[0x0112] = (250, 0, 0), 6  # the left half is red, and it belongs on top
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(tmp_path / "a.HEIC", exif=tags.tobytes())
    red = read_picture(tmp_path / "a.HEIC", (3, 6, 4))[0]
    assert red[0].min() > 200 > 50 > red[-1].max()


def test_a_sparse_matrix_of_matlab_7_3(tmp_path):
    matrix = csc_array(VALUES * (VALUES > 0))
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        (group := file.create_group("x")).attrs["MATLAB_sparse"] = 40
        group["data"], group["ir"], group["jc"] = matrix.data, np.uint64(matrix.indices), np.uint64(matrix.indptr)
        file["y"] = np.arange(40.0)[np.newaxis] % 2
    with (tmp_path / "a.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    np.testing.assert_array_equal(inputs_of(read_splits(tmp_path / "a.mat").train), np.float32(matrix.toarray()))


@pytest.mark.parametrize("stamps", [[10, 2, 9], ["2007-01-02 00:00:00", "2007-01-01 09:30:00", "2007-01-01 10:00:00"]])
def test_a_ts_files_values_follow_their_time_stamps(tmp_path, stamps):
    channel = ",".join(f"({stamp},{value})" for stamp, value in zip(stamps, [3, 1, 2], strict=True))
    rows = [f"{channel}:{channel}:{label}" for label in "abab"]
    (tmp_path / "a.ts").write_text("\n".join(["@timeStamps true", "@classLabel true a b", "@data", *rows]))
    assert inputs_of(read_splits(tmp_path / "a.ts").train).tolist() == [[[1, 2, 3]] * 2] * 4


def test_running_out_of_memory_is_called_that(tmp_path, monkeypatch):
    def run_out(*_):
        raise MemoryError

    np.savez(tmp_path / "a.npz", x=VALUES, y=np.arange(40) % 2)
    monkeypatch.setattr(files, "_npy", run_out)
    with pytest.raises(FulltiltError, match=r"Memory ran out while reading .*a.npz"):
        read_splits(tmp_path / "a.npz")


def test_a_column_that_gives_the_label_away_is_named(tmp_path, caplog):
    caplog.set_level(logging.WARNING, "fulltilt")
    dice = np.random.default_rng(0)
    rows = [
        f"{'xyz'[label]},{label + dice.random():.3f},{label + dice.normal():.3f},{dice.choice(['p', 'q'])},c{label}"
        for label in dice.integers(3, size=200)
    ]
    (tmp_path / "a.csv").write_text("\n".join(["code,score,honest,noise,label", *rows]))
    read_splits(tmp_path / "a.csv")
    assert "the label follows from 'code', 'score' alone" in caplog.text
