"""Regression, tags and rare classes, from training to export."""

import csv
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from example_data import write_pictures
from PIL import Image

import fulltilt as ft

RANDOM = np.random.default_rng(0)
POINTS = RANDOM.normal(size=(300, 2)).round(3)


def write(labels, name="label"):
    Path("data.csv").write_text(
        "\n".join([f"a,b,{name}", *(f"{a},{b},{c}" for (a, b), c in zip(POINTS, labels, strict=True))])
    )


def train(cli, *flags):
    result = cli("train", "data.csv", "--steps", 150, "--out", "run", *flags)
    assert result.status == 0, result.err
    return result


def rows_of(text):
    return list(csv.DictReader(text.splitlines()))


def exported(cli):
    assert cli("export", "run", "model.onnx").status == 0
    session = onnxruntime.InferenceSession("model.onnx")
    return session.run(None, {"inputs": POINTS.astype(np.float32)})[0], session.get_modelmeta().custom_metadata_map


def test_a_number_comes_back_in_its_own_units(cli):
    write(prices := (-50_000 + 2000 * POINTS[:, 0] - 1000 * POINTS[:, 1]).round(), "price")
    result = train(cli, "--label", "price")
    assert "so the task is regression" in result.err
    assert "Validation R2" in result.out
    rows = rows_of(cli("predict", "run", "data.csv").out)
    values = np.array([float(row["value"]) for row in rows])
    assert list(rows[0]) == ["input", "value"]
    Path("run/seen.safetensors").unlink()  # so that every row is scored
    figures = json.loads(cli("evaluate", "run", "data.csv", "--json", "--mistakes", "wrong.csv").out)
    assert figures["r2"] > 0.95
    assert figures["mae"] == pytest.approx(np.abs(values - prices).mean(), rel=1e-3)
    assert rows_of(Path("wrong.csv").read_text())[0]["input"] == f"data.csv[{np.abs(values - prices).argmax()}]"
    assert Path("run/predicted.png").read_bytes().startswith(b"\x89PNG")
    assert [each.value for each in ft.load("run").predict(POINTS)] == pytest.approx(values)
    outputs, metadata = exported(cli)
    assert outputs[:, 0] == pytest.approx(values, rel=1e-5)
    assert (metadata["task"], metadata["metadata_version"]) == ("regression", "3")


def test_tags_are_predicted_each_by_itself(cli):
    write(labels := ["|".join(["=east"] * int(a > 0) + ["north"] * int(b > 0)) for a, b in POINTS], "tags")
    assert "Validation F1" in train(cli, "--task", "multi-label", "--balance").out
    rows = rows_of(cli("predict", "run", "data.csv", "--all").out)
    assert list(rows[0]) == ["input", "label", "probability", "'=east", "north"]
    assert np.mean([row["label"].lstrip("'") == label for row, label in zip(rows, labels, strict=True)]) > 0.9
    assert json.loads(cli("evaluate", "run", "data.csv", "--json").out)["f1"] > 0.93
    assert exported(cli)[0][:, 1] == pytest.approx([float(row["north"]) for row in rows], abs=1e-5)


def test_balancing_finds_a_rare_class(cli):
    write(np.where(POINTS[:, 0] + 1.5 * RANDOM.normal(size=len(POINTS)) > 2.6, "rare", "usual"))

    def predicted_rare(*flags):
        result = cli("train", "data.csv", "--steps", 40, "--out", run := f"run{len(flags)}", *flags)
        assert "balanced accuracy" in result.out
        return np.mean([each.label == "rare" for each in ft.load(run).predict(POINTS)])

    assert predicted_rare() < 0.07 < 0.15 < predicted_rare("--balance")


def test_mistakes_are_listed_and_drawn(cli):
    write_pictures()
    assert cli("train", "pets", "--steps", 30, "--size", 12, "--out", "run").status == 0
    assert json.loads(Path("run/run.json").read_text())["task"]["preprocessing"]["input_shape"] == [3, 12, 12]
    Path("new.jpg").rename("pets/cat/stray.jpg")
    assert cli("evaluate", "run", "pets", "--mistakes", "wrong.csv").status == 0
    (row,) = rows_of(Path("wrong.csv").read_text())
    assert (row["true"], row["predicted"], row["input"]) == ("cat", "'=dog", "cat/stray.jpg")
    assert Image.open("wrong.png").format == "PNG"
    Path("pets/cat/stray.jpg").unlink()
    assert cli("evaluate", "run", "pets", "--mistakes", "wrong.csv").status == 0
    assert (rows_of(Path("wrong.csv").read_text()), Path("wrong.png").exists()) == ([], False)


def test_flags_that_do_not_suit_the_data_are_refused(cli):
    write(POINTS.sum(1))
    cli("train", "data.csv", "--balance").assert_refused("--balance", "data.csv")
    cli("train", "data.csv", "--size", 32).assert_refused("--size", "data.csv")
    cli("train", "data.csv", "--minutes", 0).assert_refused("--minutes")
    cli("evaluate", "run", "data.csv", "--mistakes", "data.csv").assert_refused("data.csv", "no list of mistakes")
    assert not Path("runs").exists()
