"""`fulltilt inspect`, and training on the manifest that it writes."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from data_sets import inputs_of, read_divided, read_splits
from example_data import write_pictures, write_signals, write_table
from media import levels, write_picture


def rows_of(manifest):
    return list(csv.DictReader(Path(manifest).read_text(encoding="utf-8").splitlines()))


def rewrite(manifest, rows):
    with Path(manifest).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def contents(division):
    splits = {"train": division.train, **division.held_out}
    return {
        split: sorted(zip(map(str, samples.labels.tolist()), map(bytes, inputs_of(samples)), strict=True))
        for split, samples in splits.items()
    }


def test_it_shows_the_classes_the_reasons_and_what_is_left_out(cli):
    write_pictures()
    Path("pets/notes.pdf").write_text("%PDF")
    result = cli("inspect", "pets")
    assert (result.status, result.err) == (0, "")
    for words in ("48 training, 12 validation", "2 classes: =dog (24), cat (24)", "the folders are the classes"):
        assert words in result.out
    assert "notes.pdf" in result.out.partition("Check")[2]
    assert not Path("runs").exists()


@pytest.mark.parametrize(("write", "data"), [(write_pictures, "pets"), (write_table, "birds.csv")])
def test_it_imports_no_torch(cli, python, write, data):
    write()
    result = python("-X", "importtime", "-m", "fulltilt", "inspect", data)
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert "2 classes" in result.out
    assert "numpy" in imported
    assert "torch" not in imported


def test_it_names_the_test_labels_that_training_lacks(cli):
    for level, folder in enumerate(["train/a", "train/b", "test/a", "test/c"]):
        write_picture(Path("data", folder, "1.png"), level)
    assert "Training lacks these test labels: c." in cli("inspect", "data").out


def zipped_pictures():
    write_pictures()
    shutil.make_archive("zipped", "zip", "pets")


def arrays():
    values = np.random.default_rng(0).normal(size=(90, 3))
    np.savez("a.npz", x_train=values[:70], y_train=np.arange(70) % 2, x_test=values[70:], y_test=np.arange(20) % 2)


def numbers():
    lines = (f"{row * 7 % 11 + row / 99:.3f},${row * 1.37:.2f}" for row in range(80))
    Path("houses.csv").write_text("\n".join(["size,price", *lines]))


def tagged():
    lines = (f"{row * 7 % 11 + row / 99:.3f},{['a;b', 'a', 'c', ''][row % 4]}" for row in range(80))
    Path("tagged.csv").write_text("\n".join(["size,tags", *lines]))


def recording():
    noise = np.random.default_rng(0).normal(size=1200)
    lines = (f"{row},{value:.4f},{'ab'[row // 100 % 2]}" for row, value in enumerate(noise))
    Path("log.csv").write_text("\n".join(["time,x,label", *lines]))


@pytest.mark.parametrize(
    ("write", "data", "hints"),
    [
        (write_pictures, "pets", {}),
        (zipped_pictures, "zipped.zip", {}),
        (write_table, "birds.csv", {"label": "species"}),
        (write_signals, "beats", {}),
        (arrays, "a.npz", {}),
        (numbers, "houses.csv", {"label": "price"}),
        (tagged, "tagged.csv", {"label": "tags"}),
        (recording, "log.csv", {"window": 10}),
    ],
)
def test_the_manifest_gives_the_same_samples_labels_and_splits(cli, write, data, hints):
    write()
    Path("elsewhere").mkdir()
    flags = [word for name, value in hints.items() for word in (f"--{name}", value)]
    assert cli("inspect", data, "--manifest", "elsewhere/m.csv", *flags).status == 0
    assert list(rows_of("elsewhere/m.csv")[0]) == ["input", "label", "split", "group"]
    assert contents(read_divided("elsewhere/m.csv", **hints)) == contents(read_divided(data, **hints))


def test_unlabelled_files_are_labelled_in_the_manifest_and_then_trained_on(cli):
    for level in range(12):
        write_picture(Path(f"loose/{level:02}.png"), 20 * level)
    cli("inspect", "loose").assert_refused("--manifest", "--label-from")
    assert cli("inspect", "loose", "--manifest", "m.csv").status == 0
    edits = ({"label": ["NA", "na"][row // 6], "split": "test" * (row % 6 == 0)} for row in range(12))
    rewrite("m.csv", [row | edit for row, edit in zip(rows_of("m.csv"), edits, strict=True)])
    assert levels(read_splits("m.csv").test) == [("NA", 0), ("na", 120)]
    assert cli("train", "m.csv", "--steps", 2, "--out", "run").status == 0
    assert json.loads(cli("evaluate", "run", "m.csv", "--json").out)["samples"] == 2
    assert len(cli("predict", "run", "m.csv").out.splitlines()) == 13


def test_edits_to_a_manifest_of_rows_count(cli):
    write_table()
    cli("inspect", "birds.csv", "--manifest", "m.csv")
    rows = [row | {"split": "", "group": place // 10} for place, row in enumerate(rows_of("m.csv")[:100])]
    rewrite("m.csv", [rows[0] | {"label": "Emperor"}, *rows[1:]])
    division = read_divided("m.csv")
    train, val = division.train.manifest, division.held_out["val"].manifest
    assert (len(val) in (10, 20), set(train.groups) & set(val.groups)) == (True, set())
    assert "Emperor" in train.labels
    rewrite("m.csv", [*rows, rows[0] | {"input": "birds.csv[500]"}])
    cli("inspect", "m.csv").assert_refused("m.csv, line 102", "birds.csv[500]")
    rewrite("m.csv", [*rows, rows[0] | {"split": "tset"}])
    cli("inspect", "m.csv").assert_refused("m.csv, line 102", "'tset'")


def test_labels_stay_text_in_a_spreadsheet_and_an_edited_manifest_is_never_replaced(cli):
    write_pictures()
    cli("inspect", "pets", "--manifest", "m.csv")
    assert {row["label"] for row in rows_of("m.csv")} == {"'=dog", "cat"}
    cli("inspect", "pets", "--manifest", "m.csv").assert_refused("m.csv exists")
