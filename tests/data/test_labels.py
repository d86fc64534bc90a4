"""Numbers and tags as labels, in every kind of data."""

import json

import numpy as np
import pytest
from data_sets import inputs_of, names_of, read_splits, reloaded
from hypothesis import given
from hypothesis import strategies as st
from media import write_pictures, write_tone

from fulltilt.data import tags
from fulltilt.data.hold_out import at_random
from fulltilt.errors import InputError
from fulltilt.kinds.reading import read_to_score

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.uniform(10, 900, 40).round(2)
INPUTS = RANDOM.normal(size=(40, 20)).round(3)
SETS = [[["red"], ["round"], ["red", "round"], [], ["big", "red"]][row % 5] for row in range(40)]


@pytest.fixture
def read(tmp_path):
    """The training samples, after checking that a stored run reads the same labels."""

    def read(content, name="data.csv", **hints):
        if content is not None:
            (tmp_path / name).write_text("\n".join(content), encoding="utf-8")
        splits = read_splits(tmp_path / name, **hints)
        stored = reloaded(splits.encoding)
        assert stored.origin.label_format == splits.encoding.origin.label_format
        if "window" not in hints:
            assert read_to_score(tmp_path / name, stored).labels.tolist() == splits.train.labels.tolist()
        return splits.train

    return read


def table(cells, header="x,target", separator=","):
    return [header, *(f"{row[0]}{separator}{cell}" for row, cell in zip(INPUTS, cells, strict=True))]


def sets_in(samples):
    return [tags.tags_in(label) for label in samples.labels.tolist()]


@pytest.mark.parametrize("form", ["{}", "${}", "{} kg", '"{:,}"', "comma"])
def test_a_continuous_label_is_a_number_to_predict(read, form):
    values = (VALUES * 10).round(1)
    lines = table(map(form.format, values))
    if form == "comma":
        lines = [line.replace(".", ",") for line in table(values, "x;target", ";")]
    assert read(lines).labels == pytest.approx(values)


def test_few_values_are_numbers_if_asked_and_gaps_are_left_out(read):
    cells = ["-", "NA", "", *[1, 2, 5] * 12, 1]
    assert read(table(cells), task="regression").labels.tolist() == cells[3:]
    assert read(table([1, 2, 5, 5] * 10)).labels.dtype.kind == "i"


@pytest.mark.parametrize(
    ("cells", "hints", "cause"),
    [
        (["a", "b"] * 20, {"task": "regression", "label": "target"}, "must be a number for regression, but holds 'a'"),
        ([*VALUES[1:], "12..5"], {}, "must be a number.*'12..5'"),
        ([*VALUES[1:], "inf"], {"task": "regression"}, "must be a number"),
        ([3] * 40, {"task": "regression"}, "same for every sample"),
        (VALUES, {"task": "classification"}, "continuous values.*--task regression"),
        (VALUES, {"task": "multi-label"}, "hardly repeat"),
        (["a", "b"] * 20, {"task": "multi-label"}, "these are classes"),
        ([0, 1] * 20, {"label": "x,target"}, "must each be 0 or 1, but column 'x'"),
    ],
)
def test_a_label_that_does_not_suit_the_task_is_refused(read, cells, hints, cause):
    with pytest.raises(InputError, match=cause):
        read(table(cells), **hints)


@pytest.mark.parametrize("write", ["|".join, "; ".join, " ".join, ", ".join, str, json.dumps])
def test_a_column_of_tags(read, write):
    cells = ['"' + write(each).replace('"', '""') + '"' for each in SETS]
    assert sets_in(read(table(cells, "x,tags"), label="tags")) == SETS


@pytest.mark.parametrize(
    "names",
    [["walk", "walk up", "walk down", "run"], ["Lee, Ann", "Lee, Bo", "Wu, Ann", "Wu, Bo"], ["-1,5", "-1", "1,5", "1"]],
)
def test_class_names_of_several_words_are_no_tags(read, names):
    assert read(table(f'"{name}"' for name in names * 10)).labels.tolist() == names * 10


def test_classes_that_are_made_of_two_parts_are_no_tags():
    assert not tags.look_like_tags(
        "stage", ["none", *(f"{stage}, {side}" for stage in "ABC" for side in ("left", "right"))]
    )


@pytest.mark.parametrize("hints", [{"label": "big,red, round"}, {"task": "multi-label"}])
@pytest.mark.parametrize("truths", [("0", "1"), ("no", "Yes"), ("-1", "1.0")])
def test_a_column_for_each_tag(read, hints, truths):
    cells = [",".join(truths[tag in each] for tag in ("big", "red", "round")) for each in SETS]
    samples = read(table(cells, "x,big,red,round"), **hints)
    assert (sets_in(samples), inputs_of(samples).shape) == (SETS, (40, 1))


@given(st.sets(st.text("ab -é,", min_size=1).map(str.strip).filter(bool)))
def test_tags_survive_joining(names):
    assert set(tags.split_tags(tags.joined(names), ",")) == set(tags.split_tags(str(list(names)), "|")) == names


@pytest.mark.parametrize("shape", [(20,), (2, 10), (1, 8, 8)])
def test_arrays(read, tmp_path, shape):
    inputs, hot = RANDOM.random((40, *shape)), [[tag in each for tag in ("big", "red", "round")] for each in SETS]
    np.savez(tmp_path / "numbers.npz", x=inputs, y=VALUES[:, None])
    assert read(None, "numbers.npz").labels == pytest.approx(VALUES)
    np.savez(tmp_path / "tags.npz", x=inputs, y=hot)
    assert sets_in(read(None, "tags.npz"))[:5] == [["1"], ["2"], ["1", "2"], [], ["0", "1"]]


def test_signals(read):
    rows = [",".join(map(str, row)) for row in INPUTS]
    ts = ["@targetLabel true", "@data", *(f"{row}:{index % 3}" for index, row in enumerate(rows))]
    assert read(ts, "a.ts").labels.tolist() == [float(index % 3) for index in range(40)]
    samples = read(
        [f"{value},{row}" for value, row in zip(VALUES, rows, strict=True)], "A_TRAIN.csv", task="regression"
    )
    assert (samples.labels.tolist(), inputs_of(samples).shape) == (VALUES.tolist(), (40, 1, 20))


def test_a_windows_number_is_the_mean_of_its_rows(read):
    samples = read(table(VALUES), window=4, label="target")
    assert samples.labels[:2] == pytest.approx([VALUES[:4].mean(), VALUES[2:6].mean()])


@pytest.mark.parametrize("kind", ["png", "wav"])
def test_files_with_a_table(read, tmp_path, kind):
    names = [f"f{index}.{kind}" for index in range(40)]
    for name in names:
        write_pictures(tmp_path, [name]) if kind == "png" else write_tone(tmp_path / name, seconds=0.05)

    def by_name(header, cells, **hints):
        samples = read([header, *(f"{name},{cell}" for name, cell in cells)], **hints)
        found = dict(zip(names_of(samples), samples.labels.tolist(), strict=True))
        return [found.get(name) for name in names]

    assert by_name("file,age", zip(names, VALUES, strict=True)) == VALUES.tolist()
    expected = list(map(tags.joined, SETS))
    assert by_name("file,tags", zip(names, map(" ".join, SETS), strict=True)) == expected
    flags = (",".join(str(int(tag in each)) for tag in ("big", "red", "round")) for each in SETS)
    assert by_name("file,big,red,round", zip(names, flags, strict=True), task="multi-label") == expected
    a_row_each = [(name, tag) for name, each in zip(names, SETS, strict=True) for tag in each or [""]]
    assert by_name("file,label", a_row_each, task="multi-label") == expected


def test_folders_named_by_numbers(read, tmp_path):
    write_pictures(tmp_path / "ages", ["20/a.png", "35.5/b.png", "35.5/c.png"])
    assert read(None, "ages", task="regression").labels.tolist() == [20, 35.5, 35.5]


def test_numbers_are_held_out_from_their_whole_range(read):
    labels = read(table(VALUES)).labels
    held = labels[at_random(labels, 8, seed=0)]
    assert np.histogram(held, np.quantile(VALUES, [0, 0.25, 0.5, 0.75, 1]))[0].tolist() == [2, 2, 2, 2]


def test_a_column_that_gives_a_number_away_is_named(read, caplog):
    read(table((f"{value * 2:.2f},{value}" for value in VALUES), "x,twice,target"))
    assert "the label follows from 'twice' alone" in caplog.text
