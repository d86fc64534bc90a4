import logging
from pathlib import Path

import numpy as np
import pytest
from data_sets import inputs_of, names_of, read_divided, read_splits, reloaded
from hypothesis import given
from hypothesis import strategies as st

from fulltilt.data.discovery import windows
from fulltilt.errors import InputError
from fulltilt.kinds.reading import read_to_predict, read_to_score


def write_recording(path, rows=1200, header="time,subject,x,y,activity", line="{t:.2f},{who},{x},{y:.3f},{label}"):
    """x holds the row's number, with a sign that keeps it from looking like the time."""
    noise = np.random.default_rng(0).normal(size=rows)
    values = [
        {
            "t": i / 50,
            "who": i // 400 + 1,
            "x": (i + 0.5) * (-1) ** i,
            "y": noise[i],
            "label": ["sit", "run"][i // 200 % 2],
        }
        for i in range(rows)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([*filter(None, [header]), *(line.format(**each) for each in values)]) + "\n")
    return path


def rows_in(samples):
    return np.abs(samples.take(slice(None))[:, 0]).astype(int)


@pytest.mark.parametrize(
    ("form", "label"),
    [({}, None), ({"header": None, "line": "{who},{label},{t:.2f},{x},{y:.3f};"}, "2")],
    ids=["named", "no header"],
)
def test_windows_have_one_label_and_only_the_channels(tmp_path, form, label):
    train = read_splits(write_recording(tmp_path / "a.csv", **form), window=20, label=label).train
    rows = rows_in(train)
    assert inputs_of(train).shape[1:] == (2, 20)
    assert (np.diff(rows) == 1).all()
    assert (np.where(rows // 200 % 2, "run", "sit") == train.labels[:, None]).all()
    assert len(np.unique(rows)) == 1200 < rows.size


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("group", "split"), [(None, None), (None, "random"), (None, "file-order"), ("subject", None)])
def test_no_row_is_on_both_sides_of_the_split(tmp_path, group, split, seed):
    division = read_divided(write_recording(tmp_path / "a.csv"), seed, window=20, group=group, split=split)
    train, val = division.train, division.held_out["val"]
    assert set(val.labels) == {"sit", "run"}
    assert not np.intersect1d(*(rows_in(side) // (400 if group else 1) for side in (train, val))).size


@given(st.lists(st.integers(1, 300), min_size=1, max_size=6), st.integers(2, 40))
def test_windows_of_two_blocks_never_overlap(lengths, length):
    runs = windows.stretches(np.repeat(np.arange(len(lengths)), lengths))
    block_of = {}
    for start, block in zip(*windows.starts_in(windows.blocks_of(runs, length), length, length // 2), strict=True):
        assert any(start in run and start + length - 1 in run for run in runs)
        assert all(block_of.setdefault(row, block) == block for row in range(start, start + length))


def test_subjects_whose_rows_take_turns_get_windows_of_their_own(tmp_path):
    rows = [f"{'ab'[i % 2]},{(i + 0.5) * (-1) ** (i // 2)},{['sit', 'run'][i // 100]}" for i in range(200)]
    (tmp_path / "a.csv").write_text("\n".join(["user,x,label", *rows]))
    assert (np.diff(rows_in(read_splits(tmp_path / "a.csv", window=10).train)) == 2).all()


def test_a_new_recording_is_predicted_stretch_by_stretch(tmp_path):
    trained = read_splits(write_recording(tmp_path / "a.csv"), window=20).encoding
    encoding = reloaded(trained)
    new = write_recording(tmp_path / "new.csv", 50, "Y;X", "{y:.3f};{x}")
    samples = read_to_predict(new, encoding)
    assert names_of(samples) == [f"{new}:2-21", f"{new}:22-41", f"{new}:32-51"]
    assert rows_in(samples)[:, 0].tolist() == [0, 20, 30]
    assert len(read_to_score(tmp_path / "a.csv", encoding)) == 60
    with pytest.raises(InputError, match=r"no recording that lasts.* for a whole window of 20"):
        read_to_predict(write_recording(new, 19), encoding)


def test_a_window_longer_than_any_label_lasts_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a.csv has no recording that lasts.*smaller --window"):
        read_splits(write_recording(tmp_path / "a.csv"), window=201)


@pytest.mark.parametrize(("window", "shape"), [(None, (6, 3, 62)), (20, (30, 2, 20))])
def test_a_file_for_each_recording_in_class_folders(tmp_path, caplog, window, shape):
    caplog.set_level(logging.INFO, "fulltilt")
    for label in ("sit", "run"):
        for take in range(3):
            write_recording(tmp_path / label / f"p{take}.csv", 60 + take, "t,x,y", "{t:.2f},{x},{y:.3f}")
    splits = read_splits(tmp_path, window=window, group=r"p(\d)")
    assert (inputs_of(splits.train).shape, set(splits.train.labels)) == (shape, {"sit", "run"})
    assert set(splits.train.manifest.groups) == {"0", "1", "2"}
    encoding = reloaded(splits.encoding)
    assert len(read_to_predict(tmp_path / "sit" / "p0.csv", encoding)) == (3 if window else 1)
    assert len(read_to_score(tmp_path, encoding)) == (18 if window else 6)


def test_the_command_line_learns_and_labels_a_recording(cli):
    waves = [f"{i},{np.sin(i * (0.3, 1.5)[i // 250 % 2]):.3f},{('slow', 'quick')[i // 250 % 2]}" for i in range(2000)]
    Path("a.csv").write_text("\n".join(["time,x,label", *waves]))
    result = cli("train", "a.csv", "--window", 25, "--steps", 60, "--out", "run")
    assert "100.00%" in result.out, result.err
    assert "Classes: quick (" in result.err
    labels = [row.split(",")[1] for row in cli("predict", "run", "a.csv").out.splitlines()[1:]]
    assert labels == (["slow"] * 10 + ["quick"] * 10) * 4


def write_class_folders(folder, names):
    for name in names:
        for subject in (1, 2):
            write_recording(folder / name / f"sub_{subject}.csv", 60, ",x,y", "{t:.2f},{x},{y:.3f}")


def test_numbered_trials_are_not_classes_unless_the_user_says_so(tmp_path):
    write_class_folders(tmp_path / "motion", ["dws_1", "dws_2", "wlk_7", "wlk_8", "sit_5"])
    with pytest.raises(InputError, match=r"dws_1, dws_2.*--label-from '.*--label folder") as refusal:
        read_splits(tmp_path, window=20)
    pattern = str(refusal.value).split("'")[1]
    assert set(read_splits(tmp_path, window=20, label_from=pattern).train.labels) == {"dws", "wlk", "sit"}
    assert len(set(read_splits(tmp_path, window=20, label="folder").train.labels)) == 5


@pytest.mark.parametrize(
    "names",
    [
        "grade_1 grade_2",
        "n01440764 n01443537",
        "speed_30 speed_50 stop",
        "cat_1 dog_2",
        "apple_1 apple_2 pear_1 pear_2 fig kiwi lime plum",
    ],
)
def test_numbered_classes_stay_classes(tmp_path, names):
    write_class_folders(tmp_path, names.split())
    assert set(read_splits(tmp_path, window=20).train.labels) == set(names.split())


def write_subjects(folder, names):
    for name in names:
        write_recording(folder / name, 400, None, "{t:.2f} {label} {x} {y:.3f}")


@pytest.mark.parametrize("ending", [".dat", ".txt", ".log"])
def test_a_folder_with_a_long_recording_for_each_subject(tmp_path, ending):
    write_subjects(tmp_path, [f"subject10{number}{ending}" for number in range(3)])
    (tmp_path / "README.txt").write_text("Three subjects.")
    if ending != ".log":
        (tmp_path / "info.csv").write_text("subject,age\n100,31\n101,25\n102,40\n")
    splits = read_splits(tmp_path, window=20, label="2")
    rows = rows_in(splits.train)
    assert inputs_of(splits.train).shape[1:] == (2, 20)
    assert (np.diff(rows) == 1).all()
    assert (np.where(rows // 200, "run", "sit") == splits.train.labels[:, None]).all()
    blocks, files = splits.train.manifest.blocks, [name.rpartition(":")[0] for name in names_of(splits.train)]
    assert len(set(blocks)) == len(set(zip(blocks, files, strict=True)))
    assert set(read_splits(tmp_path, window=20, label="2", group=r"t(\d+)").train.manifest.groups) == {
        "100",
        "101",
        "102",
    }
    encoding = reloaded(splits.encoding)
    assert len(read_to_score(tmp_path, encoding)) == len(read_to_predict(tmp_path, encoding)) == 60


def test_long_recordings_have_splits_and_their_own_classes_and_subjects(tmp_path, caplog):
    files = {"train/a": ("ann,sit", 90), "train/b": ("bo,run", 80), "train/c": ("bo,Run", 40), "train/d": ("di,sit", 9)}
    for name, (cells, rows) in (files | {"test/e": ("ed,RUN", 40), "test/f": ("ed,sit", 20)}).items():
        write_recording(tmp_path / f"{name}.csv", rows, "x,y,who,label", "{x},{y:.3f}," + cells)
    splits = read_splits(tmp_path, window=20, group="who")
    assert set(zip(splits.train.manifest.groups, splits.train.labels, strict=True)) == {("ann", "sit"), ("bo", "run")}
    assert "d.csv, line 2: left out rows, since the label 'sit' lasts for 9 rows" in caplog.text
    assert splits.test.labels.tolist() == read_to_score(tmp_path, splits.encoding).labels.tolist()
    assert splits.test.labels.tolist() == ["run", "run", "sit"]
    assert len(read_to_predict(tmp_path, splits.encoding)) == 3


def test_folders_of_recordings_that_have_labels_of_their_own_need_a_flag(tmp_path):
    write_subjects(tmp_path, ["Protocol/s1.dat", "Protocol/s2.dat", "Optional/s1.dat"])
    with pytest.raises(InputError, match="--label 'column 2' or --label folder"):
        read_splits(tmp_path, window=20)
    assert set(read_splits(tmp_path, window=20, label="column 2").train.labels) == {"sit", "run"}
