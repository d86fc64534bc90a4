"""Callbacks, early stopping and metrics."""

import csv
import json
import math

import pytest
import safetensors.torch
import sequences as seq
import torch
from loops import EXACT
from matplotlib.image import imread
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fulltilt as ft
from fulltilt.errors import InputError


class Diary(ft.Callback):
    def __init__(self, stop_at=None):
        self.entries, self.weights, self.stop_at = [], [], stop_at

    def on_train_start(self, training):
        self.entries = ["start"]

    def on_step_end(self, training):
        self.entries.append(training.step)
        if training.step == self.stop_at:
            training.stop("enough")

    def on_epoch_end(self, training):
        self.entries.append((training.epoch, sorted(training.metrics)))
        self.weights.append({name: value.clone() for name, value in training.model.state_dict().items()})

    def on_train_end(self, training):
        self.entries.append("end")

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = state["entries"]


FIGURES = ["train_loss", "val_accuracy", "val_loss"]


def test_hooks_come_in_order_and_a_stop_in_mid_epoch_is_validated(network, points, tmp_path, capsys):
    history = ft.fit(network(), points, points, epochs=9, batch_size=30, callbacks=[diary := Diary(3)], out=tmp_path)
    assert diary.entries == ["start", 1, 2, (1, FIGURES), 3, (2, FIGURES), "end"]
    assert [epoch.step for epoch in history.epochs] == [2, 3]
    assert "Stopped after step 3: enough." in capsys.readouterr().err
    settings = json.loads((tmp_path / "run.json").read_text())
    assert (settings["status"], settings["stop_reason"]) == ("finished", "enough")
    rows = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    assert [(row["step"], bool(row["val_loss"])) for row in rows] == [("1", False), ("2", True), ("3", True)]


def test_a_stopped_run_stays_stopped_until_it_is_made_longer(network, points, tmp_path):
    def entries(epochs):
        diaries = [Diary(3), Diary()]
        ft.fit(network(), points, points, epochs=epochs, batch_size=30, callbacks=diaries, out=tmp_path, resume=True)
        assert diaries[0].entries == diaries[1].entries
        return diaries[0].entries

    assert entries(2) == entries(2)
    assert entries(3) == ["start", 1, 2, (1, FIGURES), 3, 4, (2, FIGURES), 5, 6, (3, FIGURES), "end"]


@pytest.mark.parametrize("whole", [True, False], ids=["to predict", "to freeze a layer"])
def test_a_callback_may_call_eval(network, points, whole):
    class Eval(ft.Callback):
        def on_epoch_end(self, training):
            (training.model if whole else training.model[1]).eval()

    model = network(nn.BatchNorm1d(16))
    ft.fit(model, points, points, epochs=3, batch_size=30, callbacks=[Eval()])
    assert model[1].num_batches_tracked == (6 if whole else 2)


def scripted(*values):
    """A metric that gives these, one for each epoch."""
    values = iter(values)
    return lambda outputs, targets: next(values)


@pytest.mark.parametrize(
    ("name", "values", "options", "best", "last"),
    [
        ("f1", [1, 3, 2, 3, 2, 9], {}, 2, 5),
        ("rmse", [5, 4, 4, 4, 3, 3, 3, 3, 0], {}, 5, 8),
        ("f1", [1, 2, 9, 8, 7], {"patience": 9}, 3, 5),
        ("f1", [1, 1.1, 1.2, 9, 9], {"min_delta": 0.5, "patience": 2}, 1, 3),
        ("f1", [math.nan, 1, math.nan, 0, 0, 9], {}, 2, 5),
        ("terrain_iou", [1, 3, 2, 2, 2, 9], {}, 2, 5),
        ("score", [3, 1, 2, 0], {"mode": "min", "patience": 1}, 2, 3),
    ],
)
def test_early_stopping_ends_with_the_best_weights(network, points, tmp_path, name, values, options, best, last):
    model, diary, stopping = network(nn.BatchNorm1d(16)), Diary(), ft.EarlyStopping(f"val_{name}", **options)
    metrics, callbacks = {name: scripted(*values)}, [diary, stopping]
    history = ft.fit(model, points, points, epochs=len(values), metrics=metrics, callbacks=callbacks, out=tmp_path)
    assert (stopping.best_epoch, len(history.epochs)) == (best, last)
    stored = safetensors.torch.load_file(tmp_path / "weights.safetensors")
    assert_close([model.state_dict(), stored], [diary.weights[best - 1]] * 2, check_device=False, **EXACT)


def test_early_stopping_does_not_guess_a_direction():
    with pytest.raises(InputError, match='Give mode="max" or "min"'):
        ft.EarlyStopping("val_score")


def test_a_metric_sees_all_of_val_and_reaches_every_report(network, points, tmp_path, capsys):
    def top_two(outputs, targets):
        seen.append((outputs, targets))
        return (outputs.topk(2).indices == targets[:, None]).any(1).float().mean().numpy()

    seen, model = [], network(nn.Dropout())
    options = {"epochs": 2, "batch_size": 7, "device": "cpu", "out": tmp_path}
    history = ft.fit(model, points, points, metrics={"top_2": top_two, "$\\n, a": lambda *_: 1}, **options)
    assert_close(seen[-1], (model.eval()(points[0]), points[1]))
    values = pytest.approx([epoch.metrics["val_top_2"] for epoch in history.epochs], rel=1e-5)
    assert [float(top_two(*pair)) for pair in seen[:2]] == values
    rows = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    assert [float(row["val_top_2"]) for row in rows if row["val_top_2"]] == values
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [scalar.value for scalar in events.Scalars("val/top_2")] == values
    assert imread(tmp_path / "curves.png").shape[:2] == (880, 1815)  # four panels
    assert "top_2 0." in capsys.readouterr().err


def test_outputs_of_changing_length_are_padded_and_an_own_loss_gives_its_logits():
    def check(logits, labels):
        assert_close(labels, whole["labels"])
        assert_close(logits[labels != -100], model(**whole).logits[labels != -100])
        return model(**whole).loss

    model, samples = seq.LanguageModel(1), seq.sentences(11)
    loader, whole = DataLoader(samples, 3, collate_fn=seq.for_language_model), seq.for_language_model(samples)
    (epoch,) = ft.fit(model, loader, loader, loss=None, metrics={"whole": check}, device="cpu").epochs
    assert epoch.val_loss == pytest.approx(epoch.metrics["val_whole"])


def test_a_metric_must_be_one_number(network, points):
    with pytest.raises(InputError, match="'each' must return one number"):
        ft.fit(network(), points, points, metrics={"each": lambda outputs, targets: targets})


def test_time_first_outputs_are_joined_along_the_samples():
    def check(outputs, targets):
        assert_close(targets, seq.time_first(samples)[1])
        return outputs.shape[2]

    samples = seq.sentences(11)
    loader = DataLoader(samples, 4, collate_fn=seq.time_first)
    assert ft.fit(seq.Tagger(), loader, loader, metrics={"count": check}).epochs[0].metrics["val_count"] == 11


def test_a_half_precision_model_does_not_round_a_metrics_targets(points):
    data, metrics = (points[0], torch.full((60, 1), 1001.0)), {"mean": lambda _, targets: targets.mean()}
    history = ft.fit(nn.Linear(4, 1).bfloat16(), data, data, loss=nn.L1Loss(), metrics=metrics, device="cpu")
    assert history.epochs[0].metrics["val_mean"] == 1001


def test_a_callback_that_adds_parameters_and_changes_rates_can_be_resumed_for_longer(network, points, tmp_path):
    class Thaw(ft.Callback):
        def on_train_start(self, training):
            if training.step >= 2 and len(training.optimizer.param_groups) == 1:
                training.optimizer.add_param_group({"params": list(training.model[0].parameters())})

        def on_step_end(self, training):
            self.on_train_start(training)
            training.optimizer.param_groups[0]["lr"] *= 0.9

    def weights(**options):
        options |= {"optimizer": lambda p: torch.optim.Adam(p[2:]), "scheduler": lambda o, epochs: StepLR(o, 2)}
        ft.fit(model := network(), points, batch_size=20, callbacks=[Thaw()], device="cpu", **options)
        return model.state_dict()

    weights(epochs=2, out=tmp_path)
    assert_close(weights(epochs=4, out=tmp_path, resume=True), weights(epochs=4), **EXACT)
