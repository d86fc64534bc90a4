"""`predict --threshold` and `--unknown`."""

import csv
from pathlib import Path

import example_data
import numpy as np
import pandas
import pytest
import soundfile

import fulltilt as ft


def rows_of(result):
    assert result.status == 0, result.err
    return list(csv.DictReader(result.out.splitlines()))


def train_on(labels, **flags):
    x = np.random.default_rng(0).normal(size=(2, 300))
    pandas.DataFrame({"x": x[0], "y": x[1], "label": labels(x[0] + x[1] ** 3 % 1 - 0.5)}).to_csv(
        "rows.csv", index=False
    )
    Path("far.csv").write_text("x,y\n0.1,0.2\n40,0\n")
    return ft.train("rows.csv", label="label", steps=30, out="run", **flags)


@pytest.mark.parametrize("threshold", [0, 0.1, 0.5, 0.9])
def test_a_threshold_is_for_the_second_of_two_classes(cli, threshold):
    run = train_on(lambda x: np.where(x > 0, "yes", "no"))
    rows = rows_of(cli("predict", "run", "rows.csv", "--all", "--threshold", threshold))
    assert [row["label"] for row in rows] == ["yes" if float(row["yes"]) >= threshold else "no" for row in rows]
    assert all(row["probability"] == row[row["label"]] for row in rows)
    assert [each.label for each in run.predict("rows.csv", threshold=threshold)] == [row["label"] for row in rows]


def test_a_threshold_is_for_each_tag(cli):
    train_on(lambda x: np.where(x > 0.5, "a|b", np.where(x > -0.5, "a", "c")), task="multi-label")
    for row in rows_of(cli("predict", "run", "rows.csv", "--all", "--threshold", 0.2)):
        assert row["label"] == "|".join(tag for tag in "abc" if float(row[tag]) >= 0.2)
    cli("predict", "run", "rows.csv", "--threshold", 20).assert_refused("from 0 to 1")


@pytest.mark.parametrize(
    "labels", [lambda x: x, lambda x: np.digitize(x, [-0.5, 0.5])], ids=["number", "three classes"]
)
def test_a_far_row_is_unknown_and_other_tasks_have_no_threshold(cli, labels):
    run = train_on(labels)
    near, far = (list(row.values())[1:] for row in rows_of(cli("predict", "run", "far.csv", "--unknown")))
    assert (all(near), any(far)) == (True, False)
    assert np.mean([not each.label for each in run.predict("rows.csv", unknown=True)]) < 0.05
    cli("predict", "run", "far.csv", "--threshold", 0.3).assert_refused("two classes or for tags")
    Path("run/familiar.safetensors").write_bytes(b"cut")
    cli("predict", "run", "far.csv", "--unknown").assert_refused("familiar.safetensors is damaged")
    Path("run/familiar.safetensors").unlink()
    cli("predict", "run", "far.csv", "--unknown").assert_refused("Train the run again")


def test_noise_is_unknown_to_a_model_of_tones(cli):
    example_data.write_clips()
    soundfile.write("noise.wav", np.random.default_rng(0).normal(0, 0.1, 7000), 16_000)
    assert cli("train", "words", "--steps", 20, "--out", "run").status == 0
    rows = rows_of(cli("predict", "run", "noise.wav", "words/yes/3.wav", "--unknown"))
    assert [row["label"] for row in rows] == ["", "yes"]
