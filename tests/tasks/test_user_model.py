import json
import shutil
import sys

import pytest

import fulltilt as ft

SOURCE = """
import math
from pathlib import Path
from torch import nn
from my_layers import Head

Path("ran").touch()

def build(input_shape, num_classes):
    return nn.Sequential(nn.Flatten(), Head(math.prod(input_shape), num_classes))

def other():
    Path("other ran").touch()
"""


@pytest.fixture
def run(cli, stripes, tmp_path):
    """A run of a model file that imports its neighbour, and leaves a mark whenever it is run."""
    project = tmp_path / "project"
    project.mkdir()
    (project / "net.py").write_text(SOURCE)
    (project / "my_layers.py").write_text("from torch.nn import Linear as Head")
    result = cli("train", stripes, "--model", "project/net.py:build", "--steps", 20, "--lr", 0.01, "--out", "run")
    assert result.status == 0, result.err
    (tmp_path / "ran").unlink()
    del sys.modules["my_layers"]
    yield tmp_path / "run"
    sys.modules.pop("my_layers", None)


def test_ones_own_run_loads_after_the_file_has_changed(cli, run, stripes, tmp_path):
    (tmp_path / "project" / "net.py").write_text("raise SystemExit")
    (run / "my_layers.py").write_text("raise SystemExit")
    result = cli("evaluate", run, stripes, "--json")
    assert json.loads(result.out).items() >= {"accuracy": 1.0, "samples": 31}.items()
    assert "model.py" in result.err


def test_each_run_gets_its_own_neighbours_and_a_change_in_them_is_reported(cli, run, stripes, tmp_path, caplog):
    other = shutil.copytree(tmp_path / "project", tmp_path / "other", ignore=shutil.ignore_patterns("__pycache__"))
    (other / "my_layers.py").write_text("import torch\nclass Head(torch.nn.Linear): pass")
    cli("train", stripes, "--model", "other/net.py:build", "--steps", 1, "--out", "second")
    assert [type(ft.load(each).model[1]).__name__ for each in (run, "second", run)] == ["Linear", "Head", "Linear"]
    assert "has changed" not in caplog.text
    (other / "my_layers.py").write_text("from torch.nn import Linear as Head")
    ft.load("second")
    assert "my_layers, which has changed" in caplog.text


CHATTY = """
from torch import nn

class Net(nn.Linear):
    def forward(self, x):
        print("hello")
        return super().forward(x.flatten(1)).squeeze()

def build():
    return Net(64, 3).double()
"""


def test_a_model_that_prints_squeezes_and_is_in_float64(cli, stripes, tmp_path):
    (tmp_path / "net.py").write_text(CHATTY)
    assert (
        cli("train", stripes, "--model", "net.py:build", "--steps", 2, "--batch-size", 30, "--out", "run").status == 0
    )
    assert json.loads(cli("evaluate", "run", stripes, "--json").out)["samples"] == 31
    assert len(cli("predict", "run", stripes).out.splitlines()) == 32
    assert cli("export", "run", "net.onnx").status == 0


def test_code_from_elsewhere_runs_only_when_allowed(cli, run, stripes, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    (tmp_path / "project" / "my_layers.py").rename(run / "my_layers.py")
    cli("predict", run, stripes).assert_refused("model.py", "--trust-code")
    assert not (tmp_path / "ran").exists()
    assert cli("predict", run, stripes, "--trust-code").status == 0
    assert len(ft.load(run, trust_code=True).predict(stripes)) == 31


@pytest.mark.parametrize(("file", "old", "new"), [("model.py", "ran", "ran "), ("run.json", '"build"', '"other"')])
def test_an_edited_run_is_no_longer_trusted(cli, run, stripes, tmp_path, file, old, new):
    (run / file).write_text((run / file).read_text().replace(old, new))
    cli("evaluate", run, stripes).assert_refused("--trust-code")
    assert not list(tmp_path.glob("*ran*"))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def build(:", ["SyntaxError"]),
        ("def build(): return 1 / 0", ["line 2", "ZeroDivisionError"]),
        ("def make(): pass", ["no function", "build"]),
        ("def build(): pass", ["returned NoneType"]),
        ("def build(width): pass", ["width", "input_shape"]),
        ("def build(): return Sequential(Flatten(), Linear(784, 3))", ["cannot take", "(2, 1, 8, 8)"]),
        ("def build(): return Sequential(Flatten(), Linear(64, 2))", ["(2, 2)", "3 classes"]),
        ("def build(): return Linear(8, 3)", ["(2, 1, 8, 3)", "3 classes"]),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_before_training(cli, stripes, tmp_path, source, words):
    (tmp_path / "net.py").write_text(f"from torch.nn import *\n{source}")
    cli("train", stripes, "--model", "net.py:build").assert_refused("net.py", *words)
    assert not (tmp_path / "runs").exists()


def test_a_model_that_fails_in_training_gets_a_message(cli, stripes, tmp_path):
    layers = "Flatten(), Linear(64, 3), Sigmoid(), Threshold(0.5, 0, inplace=True)"  # the gradient needs what it erases
    (tmp_path / "net.py").write_text(f"from torch.nn import *\ndef build(): return Sequential({layers})")
    result = cli("train", stripes, "--model", "net.py:build", "--out", "run")
    assert result.status == 1
    assert "net.py: the model failed in training" in result.err
    assert json.loads((tmp_path / "run" / "run.json").read_text())["status"] == "failed"
