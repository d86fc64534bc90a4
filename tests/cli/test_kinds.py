"""The manual's example for each kind of data, run from training to export on small made-up data."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from example_data import RANDOM, write_clips, write_pictures, write_signals, write_table
from PIL import Image

from fulltilt.kinds.encoding import stored_encoding
from fulltilt.kinds.reading import read_to_predict

MANUAL = (Path(__file__).resolve().parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")


def write_zipped_clips():
    expected = write_clips()
    shutil.make_archive("words", "zip", "words")
    return expected


@pytest.mark.parametrize(
    ("data", "write", "new_input"),
    [
        ("pets/", write_pictures, "new.jpg"),
        ("words.zip", write_zipped_clips, "new.flac"),
        ("beats/", write_signals, "beats/beats_TEST.tsv"),
        ("birds.csv", write_table, "new.csv"),
    ],
)
def test_the_manuals_example(cli, data, write, new_input):
    expected = write()
    train = shlex.split(re.search(rf"^fulltilt (train {data} .*)", MANUAL, re.MULTILINE)[1], comments=True)
    run = train[train.index("--out") + 1]
    trained = cli(*train, "--steps", 40)
    assert trained.status == 0, trained.err
    rows = list(csv.DictReader(cli("predict", run, new_input).out.splitlines()))
    assert [row["label"] for row in rows] == expected

    assert json.loads(cli("evaluate", run, data, "--json").out)["accuracy"] > 0.95
    assert "Precision" in cli("evaluate", run, data).out
    assert Path(run, "confusion.png").read_bytes().startswith(b"\x89PNG")

    assert cli("export", run, "model.onnx").status == 0
    assert str(Path(__file__).resolve().parents[2]).encode() not in Path("model.onnx").read_bytes()
    session = onnxruntime.InferenceSession("model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    encoding = stored_encoding(metadata["kind"], json.loads(metadata["preprocessing"]))
    inputs = read_to_predict(Path(new_input), encoding).take(slice(None)).astype(np.float32)
    (probabilities,) = session.run(None, {"inputs": inputs})
    labels = json.loads(metadata["labels"])
    assert [labels[index] for index in probabilities.argmax(1)] == [label.lstrip("'") for label in expected]
    assert probabilities.max(1) == pytest.approx([float(row["probability"]) for row in rows], abs=1e-5)


def test_a_network_for_another_kind_of_data_is_refused(cli):
    write_table()
    cli("train", "birds.csv", "--model", "deep-mnist").assert_refused("deep-mnist", "table-mlp")
    cli("train", "birds.csv", "--pretrained").assert_refused("birds.csv", "images")


def test_export_refuses_a_name_that_is_not_onnx(cli):
    cli("export", "run", "run/weights.safetensors").assert_refused(".onnx")
    cli("export", "run", "absent/model.onnx").assert_refused("absent")


def test_numbered_classes_sort_as_numbers_and_match_by_name(cli):
    for split, classes in [("train", ["1", "2", "10"]), ("val", ["1", "10"])]:
        for name, index in ((name, index) for name in classes for index in range(6)):
            (folder := Path("data", split, name)).mkdir(parents=True, exist_ok=True)
            Image.new("L", (8, 8), {"1": 0, "2": 120, "10": 240}[name] + index + 7 * (split == "val")).save(
                folder / f"{index}.png"
            )
    assert re.search("Validation accuracy +100.00% of 12", cli("train", "data", "--steps", 60, "--out", "run").out)
    assert json.loads(Path("run/run.json").read_text())["task"]["labels"] == ["1", "2", "10"]


def test_ids_give_no_false_accuracy(cli):
    rows = [f"{n},{1000 + n},{RANDOM.normal():.3f},{RANDOM.normal():.3f},{'ab'[n // 200]}" for n in range(400)]
    Path("noise.csv").write_text("\n".join([",id,x,y,label", *rows]))
    assert cli("train", "noise.csv", "--steps", 100, "--out", "run").status == 0
    assert json.loads(Path("run/run.json").read_text())["scores"]["val"]["accuracy"] < 0.7


def test_one_extreme_cell_neither_flattens_its_column_nor_gives_nan(cli):
    rows = [f"{RANDOM.normal(3 * (n % 2), 0.3):.3f},category_{'ab'[n % 2]}_long" for n in range(200)]
    Path("odd.csv").write_text("\n".join(["size,label", *rows, "-9999,category_a_long", "-9999,category_a_long"]))
    assert "-9999" in cli("train", "odd.csv", "--steps", 40, "--out", "run").err
    Path("run/seen.safetensors").unlink()  # so that the odd rows are scored too
    assert "(2) category_b_long" in (report := cli("evaluate", "run", "odd.csv").out)
    assert "100.00% of 202" in report
    Path("huge.csv").write_text("size\n3e38\n")
    assert re.search(r"category_b_long,[01]\.\d+", cli("predict", "run", "huge.csv").out)
