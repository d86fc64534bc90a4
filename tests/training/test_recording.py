import csv
import errno
import json
import os

import pytest
import safetensors.torch
import torch
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close

import fulltilt as ft
from fulltilt.errors import InputError
from fulltilt.training.reports.model_graph import model_graph
from fulltilt.training.runs.folder import RunFolder


def test_the_folder_holds_what_was_trained_and_measured(network, points, tmp_path):
    model = network()
    history = ft.fit(model, points, points, epochs=2, batch_size=20, seed=7, device="cpu", out=tmp_path)

    settings = json.loads((tmp_path / "run.json").read_text())
    assert (settings["format_version"], settings["status"], settings["steps_done"]) == (3, "finished", 6)
    assert settings["training"].items() >= {"seed": 7, "batch_size": 20, "optimizer": "Adam"}.items()
    assert_close(safetensors.torch.load_file(tmp_path / "weights.safetensors"), model.state_dict(), rtol=0, atol=0)
    assert imread(tmp_path / "curves.png").std() > 0

    rows = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert [float(row["train_loss"]) for row in rows] == pytest.approx(history.losses, rel=1e-5)
    assert [row["step"] for row in rows if row["val_accuracy"]] == ["3", "6"]

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [scalar.value for scalar in events.Scalars("train/loss")] == pytest.approx(history.losses)
    assert events.Scalars("val/accuracy")[-1].value == pytest.approx(history.epochs[-1].val_accuracy)
    calls = [node.op for node in events.Graph().node if node.op != "Parameter"]
    assert calls == ["Input", "linear", "relu", "linear", "Output"]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(4, 4)

    def forward(self, x):
        return self.shared(self.shared(x)) + x if x.tolist()[0][0] > 0 else x


def test_the_graph_follows_python_control_flow_and_reused_layers():
    inputs_of = {node.name: list(node.input) for node in model_graph(Branching(), torch.ones(2, 4)).node}
    weights = ["Branching/shared/weight", "Branching/shared/bias"]
    assert inputs_of["Branching/shared/linear"] == ["input", *weights]
    assert inputs_of["Branching/shared/linear-2"] == ["Branching/shared/linear", *weights]
    assert inputs_of["Branching/add"] == ["Branching/shared/linear-2", "input"]
    assert inputs_of["output"] == ["Branching/add"]


def test_a_folder_in_use_is_never_overwritten(network, points, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        ft.fit(network(), points, out=tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_ctrl_c_still_saves_the_weights(network, points, tmp_path):
    class Interrupting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            if self.reads > 40:
                raise KeyboardInterrupt
            return super().__getitem__(index)

    model = network()
    with pytest.raises(KeyboardInterrupt):
        ft.fit(model, Interrupting(zip(*points, strict=True)), batch_size=20, device="cpu", out=tmp_path)
    settings = RunFolder.open(tmp_path).settings
    assert (settings["status"], settings["steps_done"]) == ("interrupted", 2)
    assert_close(safetensors.torch.load_file(tmp_path / "weights.safetensors"), model.state_dict())


def test_tied_weights_are_saved_under_both_names(tmp_path):
    layer = nn.Linear(2, 2)
    RunFolder.create(tmp_path).save_weights(nn.Sequential(layer, layer))
    saved = safetensors.torch.load_file(tmp_path / "weights.safetensors")
    assert_close([saved["0.weight"], saved["1.weight"]], [layer.weight, layer.weight])


def test_a_full_disk_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = RunFolder.create(tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space.*run\.json"):
        run.update(status="finished")
    assert [file.name for file in tmp_path.iterdir()] == ["run.json"]
    assert "status" not in RunFolder.open(tmp_path).settings
