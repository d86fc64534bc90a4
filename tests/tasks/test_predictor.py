"""Predicting from what a program holds."""

import csv
import json
import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch
from example_data import RANDOM, write_clips, write_pictures, write_signals, write_table
from PIL import Image

import fulltilt as ft
from fulltilt.errors import InputError


@pytest.fixture
def trained(cli):
    def train(write, *arguments):
        write()
        result = cli("train", *arguments, "--steps", 8, "--out", "run")
        assert result.status == 0, result.err
        return ft.load("run")

    return train


def assert_alike(found, expected):
    assert len(found) == len(expected)
    for each, other in zip(found, expected, strict=True):
        assert each.probabilities == pytest.approx(other.probabilities, abs=1e-5)


def test_pictures(trained, cli):
    run = trained(write_pictures, "pets")
    pixels = RANDOM.integers(0, 256, (31, 47, 3), np.uint8)
    (picture := Image.fromarray(pixels)).save("new.png")
    (expected,) = run.predict("new.png")
    forms = [picture, picture.convert("RGBA"), pixels, pixels / 255, torch.tensor(pixels).permute(2, 0, 1), "new.png"]
    assert_alike(run.predict(forms), [expected] * len(forms))
    assert_alike(run.predict(np.stack([pixels] * 2)), [expected] * 2)
    assert [each.input for each in run.predict([picture, pixels]) + run.predict(picture)] == [
        "input[0]",
        "input[1]",
        "input",
    ]
    assert (expected.probabilities[expected.label], expected.value) == (expected.probability, None)
    assert json.loads(json.dumps(asdict(expected)))["probabilities"] == expected.probabilities
    (row,) = csv.DictReader(cli("predict", "run", "new.png", "--all").out.splitlines())
    assert [float(row[name]) for name in ("'=dog", "cat")] == pytest.approx(
        [*expected.probabilities.values()], abs=1e-6
    )
    for wrong in (np.zeros(7), np.zeros((20, 20, 5)), np.zeros((2, 2, 3, 20, 20))):
        with pytest.raises(InputError, match=r"input has shape .* takes samples of shape \(3, 20, 20\)"):
            run.predict(wrong)
    with pytest.raises(InputError, match="is a table, but the model takes pictures"):
        run.predict(pa.table({"a": [1]}))
    with pytest.raises(TypeError, match="not object"):
        run.predict(object())


def test_data_frames(trained):
    pandas = pytest.importorskip("pandas")
    run = trained(write_table, "birds.csv")
    frame = pandas.DataFrame({"island": ["West", None, "North"], "length": [41.125, None, 29.5]}, index=[7, 3, 5])
    frame.to_csv("frame.csv", index=False, na_rep="NA", sep=";", decimal=",")
    assert_alike(run.predict(frame), run.predict("frame.csv"))  # although the training file has decimal commas
    assert_alike(run.predict([frame[:1], pa.table(frame[1:])]), run.predict(frame))
    with pytest.raises(InputError, match=r"lacks columns .* 'length'"):
        run.predict(frame[["island"]])
    with pytest.raises(InputError, match="trained on categories"):
        run.predict(np.zeros((2, 3)))
    with pytest.raises(InputError, match="is a picture"):
        run.predict(Image.new("L", (4, 4)))


def test_signals(trained):
    run = trained(write_signals, "beats")
    rows, expected = np.loadtxt("beats/beats_TEST.tsv")[:, 1:], run.predict("beats/beats_TEST.tsv")
    for form in (rows, rows.tolist(), list(rows), pa.table({str(step): rows[:, step] for step in range(40)})):
        assert_alike(run.predict(form), expected)


def test_clips(trained):
    run = trained(write_clips, "words")
    for dtype in ("float32", "int16"):
        assert_alike(run.predict(soundfile.read("words/no/3.wav", dtype=dtype)[0]), run.predict("words/no/3.wav"))
    with pytest.raises(InputError, match=r"mono clip .* 16,000 Hz"):
        run.predict(np.zeros((8000, 2)))


def test_recordings(trained):
    columns = {"ax": RANDOM.normal(size=200).round(2), "ay": RANDOM.normal(size=200).round(2)}
    rows = (f"{ax},{ay},{'ab'[row // 100]}" for row, (ax, ay) in enumerate(zip(*columns.values(), strict=True)))
    run = trained(lambda: Path("log.csv").write_text("\n".join(["ax,ay,label", *rows])), "log.csv", "--window", 10)
    assert_alike(run.predict(pa.table(columns)), expected := run.predict("log.csv"))
    assert_alike(run.predict(np.stack(list(columns.values()), 1)[:10]), expected[:1])
    with pytest.raises(InputError, match="whole recording as a data frame"):
        run.predict(np.zeros((200, 2)))


def test_the_manuals_example_predicts(trained):
    trained(write_pictures, "pets")
    Path("runs").mkdir()
    Path("run").rename("runs/pets")
    Image.fromarray(RANDOM.integers(0, 256, (31, 47, 3), np.uint8)).save("new.jpg")
    page = (Path(__file__).resolve().parents[2] / "docs" / "predicting.md").read_text(encoding="utf-8")
    exec(*re.findall(r"```python\n(.*?)```", page, re.DOTALL), names := {})
    assert names["result"].probability == max(names["result"].probabilities.values())
