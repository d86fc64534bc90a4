"""What a file declares beats what its values look like."""

import io
import json
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from data_sets import inputs_of, names_of, read_splits
from media import levels
from PIL import Image
from pyarrow import feather, parquet

from fulltilt.errors import InputError

SIZES = [row / 4 + 0.125 for row in range(40)]
KINDS = ["a", "b"] * 20


def features(splits):
    return {feature.name: feature.categories for feature in splits.encoding.origin.features}


def png(level):
    Image.new("L", (8, 8), level).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def test_arffs_nominal_numbers_are_categories_and_classes(tmp_path):
    codes = ",".join(str(7 * code) for code in range(30))
    header = f"@relation r\n@attribute zone {{1,2,3}}\n@attribute size numeric\n@attribute class {{{codes}}}\n@data\n"
    (path := tmp_path / "t.arff").write_text(
        header + "".join(f"{n % 3 + 1},{n / 7},{7 * (n % 30)}\n" for n in range(50))
    )
    splits = read_splits(path)
    assert features(splits) == {"zone": ("1", "2", "3"), "size": None}
    assert splits.encoding.origin.label_format.task == "classification"


@pytest.mark.parametrize("sort", [pl.String, pl.Categorical, pl.Enum(["None", "NA", "10", "20"])])
@pytest.mark.parametrize("ending", ["parquet", "feather"])
def test_polars_text_is_never_a_gap_or_a_number(tmp_path, sort, ending):
    frame = pl.DataFrame({"size": SIZES, "code": ["10", "10", "20", "20"] * 10, "label": ["None", "NA"] * 20})
    frame = frame.cast({"code": sort, "label": sort})
    (frame.write_parquet if ending == "parquet" else frame.write_ipc)(path := tmp_path / f"t.{ending}")
    splits = read_splits(path)
    assert (features(splits), splits.train.labels[:2].tolist()) == (
        {"size": None, "code": ("10", "20")},
        ["None", "NA"],
    )


def test_uuids_name_the_rows_and_lists_are_columns(tmp_path):
    keys = pa.array([uuid.UUID(int=row + 1).bytes for row in range(40)], pa.uuid())
    columns = {"key": keys, "vector": [[size, -size] for size in SIZES], "label": pa.array(KINDS, pa.string_view())}
    feather.write_feather(pa.table(columns), path := tmp_path / "t.feather")
    train = read_splits(path).train
    assert (names_of(train)[0], inputs_of(train)[0].tolist()) == (uuid.UUID(int=1).hex, [0.125, -0.125])


def test_pictures_in_parquet_shards_with_their_class_names(tmp_path):
    notes = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"]}}}})}
    for name, shades in [
        ("train-00000-of-00002", (0, 1)),
        ("train-00001-of-00002", (2, 3)),
        ("test-00000-of-00001", (5,)),
    ]:
        columns = {"image": [{"bytes": png(level), "path": f"{level}.png"} for level in shades]}
        table = pa.table(columns | {"label": [level % 2 for level in shades]}, metadata=notes)
        parquet.write_table(table, tmp_path / f"{name}.parquet")
    splits = read_splits(tmp_path)
    assert (levels(splits.train), levels(splits.test)) == (
        [("cat", 0), ("dog", 1), ("cat", 2), ("dog", 3)],
        [("dog", 5)],
    )
    (tmp_path / "train-00001-of-00002.parquet").unlink()
    with pytest.raises(InputError, match="1 of 2 shards"):
        read_splits(tmp_path)


def test_bytes_that_are_no_files_are_not_passed_over(tmp_path):
    parquet.write_table(
        pa.table({"blob": [b"\1\2"] * 40, "size": SIZES, "label": KINDS}), path := tmp_path / "t.parquet"
    )
    with pytest.raises(InputError, match="--ignore 'blob'"):
        read_splits(path)
    assert features(read_splits(path, ignore=("blob",))) == {"size": None}


def test_a_partitions_folder_is_a_column(tmp_path):
    parquet.write_to_dataset(pa.table({"size": SIZES, "label": KINDS}), tmp_path, partition_cols=["label"])
    train = read_splits(tmp_path).train
    assert sorted(zip(inputs_of(train)[:, 0].tolist(), train.labels.tolist(), strict=True)) == [
        *zip(SIZES, KINDS, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "write"), [("t.jsonl", lambda rows: "\r\n".join(map(json.dumps, rows)) + "\n\n"), ("t.json", json.dumps)]
)
def test_json_records_with_nested_and_missing_keys(tmp_path, name, write):
    rows = [{"body": {"size": size}, "label": kind} for size, kind in zip(SIZES, KINDS, strict=True)]
    (path := tmp_path / name).write_text(write([{"label": "b"}, *rows]), encoding="utf-8-sig")
    splits = read_splits(path)
    assert features(splits) == {"body.size": None}
    np.testing.assert_array_equal(inputs_of(splits.train)[:, 0], [np.nan, *SIZES])


@pytest.mark.parametrize("orient", ["columns", "split", "table", "records"])
def test_json_as_pandas_writes_it(tmp_path, orient):
    pd.DataFrame({"size": SIZES, "label": KINDS}).to_json(path := tmp_path / "t.json", orient=orient)
    train = read_splits(path).train
    assert (inputs_of(train).ravel().tolist(), train.labels.tolist()) == (SIZES, KINDS)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["EU", "NA", "AS"] * 20, ["AS", "EU", "NA"]),
        (["AA", "Aa", "aa"] * 20, ["AA", "Aa", "aa"]),
        (["1.1", "1.10", "1.2"] * 20, ["1.1", "1.10", "1.2"]),
        (["yes", "NA", "no"] * 20, ["no", "yes"]),
        (["Cat", "dog"] * 20 + ["cat"], ["Cat", "dog"]),
    ],
)
def test_common_codes_stay_classes_of_their_own(tmp_path, labels, classes):
    (path := tmp_path / "t.csv").write_text("x,label\n" + "".join(f"{n / 7},{each}\n" for n, each in enumerate(labels)))
    assert sorted(set(read_splits(path).train.labels.tolist())) == classes


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("t.h5", b"\x89HDF\r\n\x1a\n", "HDF5"),
        ("t.pkl", b"\x80\x04.", "pickle"),
        ("t.txt", b"+1 3:1 11:0.5\n-1 5:1 7:1 14:1\n+1 3:1 6:1\n", "LIBSVM"),
    ],
)
def test_a_format_that_is_not_read_is_refused_by_its_name(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    for data in (tmp_path / name, tmp_path):
        with pytest.raises(InputError, match=words):
            read_splits(data)
