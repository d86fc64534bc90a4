"""Going on from a run, and within a time."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from example_data import write_pictures, write_table
from media import write_picture
from torch.testing import assert_close

import fulltilt as ft
from fulltilt.kinds.image import learning
from fulltilt.kinds.image.resnet import resnet18
from fulltilt.kinds.recipe import Recipe
from fulltilt.tasks import time_budget


def settings(run):
    return json.loads(Path(run, "run.json").read_text())


def members_odds(run, first, second):
    trained = ft.load(run)
    scores = trained.model.each(torch.linspace(-1, 1, 12).view(4, 3))
    return scores[..., trained.labels.index(first)] - scores[..., trained.labels.index(second)]


@pytest.mark.parametrize("model", ["table-ensemble", "table-net"])
def test_from_keeps_the_head_of_the_classes_that_stay(cli, model):
    write_table()
    assert cli("train", "birds.csv", "--model", model, "--steps", 40, "--out", "old").status == 0
    rows = (f"{20 + index % 30};North;{['AAA', 'gentoo', 'Adélie'][index % 3]}" for index in range(45))
    Path("more.csv").write_text("\n".join(["Length;island;species", *rows]), encoding="utf-8")
    result = cli("train", "more.csv", "--from", "old", "--steps", 1, "--lr", 1e-12, "--out", "new")
    assert "its head is kept for Adélie, gentoo; new: AAA" in result.err
    assert_close(members_odds("new", "gentoo", "Adélie"), members_odds("old", "Gentoo", "Adélie"), rtol=1e-4, atol=1e-5)


def test_from_reads_pictures_as_the_earlier_run_did_and_refuses_another_kind(cli):
    write_pictures()
    write_table()
    assert cli("train", "pets", "--steps", 2, "--out", "old").status == 0
    for index in range(8):
        write_picture(Path("more", ["cat", "fox"][index % 2], f"{index}.png"), index, size=(50, 30))
    result = cli("train", "more", "--from", "old", "--steps", 2, "--out", "new")
    assert "kept for cat; new: fox; dropped: =dog" in result.err
    assert settings("new")["task"]["preprocessing"] == settings("old")["task"]["preprocessing"]
    cli("train", "birds.csv", "--from", "old").assert_refused("--from old", "birds.csv", "same kind")
    cli("train", "more", "--from", "pets").assert_refused("pets is not a run")
    cli("train", "more", "--from", "old", "--model", "mlp").assert_refused("--from", "--model")


@pytest.mark.parametrize(("outputs", "status"), [("num_classes", 0), ("2", 2)])
def test_from_finds_the_head_of_a_model_of_ones_own(cli, outputs, status):
    write_pictures()
    layers = f"nn.Flatten(), nn.LazyLinear(4), nn.LazyLinear({outputs})"
    Path("net.py").write_text(f"from torch import nn\nbuild = lambda num_classes: nn.Sequential({layers})")
    assert cli("train", "pets", "--model", "net.py:build", "--steps", 2, "--out", "old").status == 0
    Path("pets/=dog").rename("pets/dog")
    result = cli("train", "pets", "--from", "old", "--steps", 1, "--lr", 1e-12, "--out", "new")
    assert result.status == status, result.err
    if status:
        result.assert_refused("num_classes")
    else:
        torch.testing.assert_close(ft.load("new").model[2].weight[0], ft.load("old").model[2].weight[1])


@pytest.fixture
def weights(tmp_path):
    safetensors.torch.save_file(resnet18((3, 96, 96), 5).state_dict(), tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


def test_pretrained_crops_and_standardises_as_its_backbone_and_a_later_run_learns_a_new_class(cli, weights):
    write_pictures()
    assert cli("train", "pets", "--weights", weights, "--size", 64, "--out", "old").status == 0
    stored = settings("old")["task"]["preprocessing"]
    assert (stored["crop"], stored["input_shape"], stored["mean"][0]) == (True, [3, 64, 64], 123.675)
    assert settings("old")["scores"]["val"]["accuracy"] == 1
    assert "give --from old" in cli("train", "absent", "--weights", "old/weights.safetensors").err
    for index in range(20):
        write_picture(Path(f"pets/snow/{index}.png"), 230 + index)
    assert cli("train", "pets", "--from", "old", "--out", "new").status == 0
    assert settings("new")["scores"]["val"]["accuracy"] > 0.9


def test_an_unknown_backbone_is_refused_before_the_data_is_read(cli):
    cli("train", "absent", "--pretrained", "--model", "timm:resnet19").assert_refused("timm")


def stop_after_a_checkpoint(cli, *command):
    """Leaves the run as one that was killed before its last steps, and returns the weights that those gave."""
    assert cli(*command, "--checkpoint-every", 4).status == 0
    max(Path("run/checkpoints").iterdir()).unlink()
    weights = Path("run/weights.safetensors").read_bytes()
    Path("run/weights.safetensors").unlink()
    return weights


def test_a_stopped_run_goes_on_with_its_own_network_and_recipe(cli, monkeypatch):
    write_pictures()
    weights = stop_after_a_checkpoint(cli, "train", "pets", "--steps", 7, "--out", "run")
    monkeypatch.setattr(learning, "_COLOUR_WIDTHS", (8, 8))
    monkeypatch.setattr(learning, "shifts_for", lambda shape: None)
    monkeypatch.setattr(learning, "with_muon", lambda *_: Recipe(rate=1, batch_size=3))
    assert cli("train", "pets", "--out", "run", "--resume").status == 0
    assert Path("run/weights.safetensors").read_bytes() == weights
    cli("train", "pets", "--out", "run", "--resume", "--lr", 0.5).assert_refused("learning rate")
    cli("train", "pets", "--out", "run", "--resume", "--size", 5).assert_refused("cannot be resumed", "--size is 5")


@pytest.mark.parametrize("flags", [("--lr", 0.01), ("--pretrained",)])
def test_a_stopped_run_without_a_recipe_goes_on_from_its_identity(cli, weights, flags):
    write_pictures()
    flags = ("--weights", weights) if flags == ("--pretrained",) else ("--model", "mlp", *flags)
    finished = stop_after_a_checkpoint(cli, "train", "pets", *flags, "--steps", 7, "--out", "run")
    stored = {key: value for key, value in settings("run").items() if key != "recipe"}
    Path("run/run.json").write_text(json.dumps(stored | {"format_version": 2, "recipe_version": 2}))
    assert cli("train", "pets", *flags[:2], "--out", "run", "--resume").status == 0
    assert Path("run/weights.safetensors").read_bytes() == finished


def test_minutes_shortens_the_schedule_and_a_resumed_run_keeps_its_length(cli, stripes, monkeypatch):
    now = itertools.count(0, 0.25).__next__  # so each step of the trial takes a quarter of a second

    monkeypatch.setattr("fulltilt.tasks.train.time", type("Time", (), {"perf_counter": now}))
    monkeypatch.setattr(time_budget, "time", type("Time", (), {"perf_counter": now}))
    command = "train", stripes, "--minutes", 1, "--out", "run"
    assert cli(*command).status == 0
    stored = settings("run")
    # A second model, which calibrates so small a data set, gets half of the time.
    assert 60 < stored["steps_done"] == stored["training"]["steps"] < 30 / 0.25
    assert (stored["status"], stored["stop_reason"]) == ("finished", None)
    assert float(Path("run/metrics.csv").read_text().splitlines()[-1].split(",")[2]) < stored["recipe"]["rate"] / 50
    shutil.copytree("run", "copy")
    assert cli("train", stripes, "--minutes", 9, "--out", "copy", "--resume").status == 0
    assert settings("copy")["steps_done"] == stored["steps_done"]
