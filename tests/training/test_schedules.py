import csv

import pytest
import torch
from loops import EXACT, sgd
from torch.optim import lr_scheduler as lr
from torch.testing import assert_close

import fulltilt as ft
from fulltilt.errors import InputError

pytestmark = pytest.mark.filterwarnings("error:.*lr_scheduler")

EPOCHS, STEPS_IN_EPOCH = 4, 3


def warm_up_then_cosine(optimizer, length):
    parts = [lr.LinearLR(optimizer, 0.1, total_iters=2), lr.CosineAnnealingLR(optimizer, length - 2)]
    return lr.SequentialLR(optimizer, parts, [2])


BY_STEP = {
    "one cycle": lambda optimizer, steps: lr.OneCycleLR(optimizer, 0.1, total_steps=steps),
    "cyclic": lambda optimizer, steps: lr.CyclicLR(optimizer, 0.01, 0.1, 2),
    "cosine": lambda optimizer, steps: lr.CosineAnnealingLR(optimizer, steps),
    "one cycle from epochs": lambda optimizer, epochs: lr.OneCycleLR(optimizer, 0.1, epochs=4, steps_per_epoch=3),
    "cosine over a known total": lambda optimizer, steps: lr.CosineAnnealingLR(optimizer, EPOCHS * STEPS_IN_EPOCH),
    "cosine over many steps": lambda optimizer, steps: lr.CosineAnnealingLR(optimizer, 400),
    "restarts": lambda optimizer, steps: lr.CosineAnnealingWarmRestarts(optimizer, steps // 2),
    "step": lambda optimizer, steps: lr.StepLR(optimizer, steps // 3),
    "milestones": lambda optimizer, steps: lr.MultiStepLR(optimizer, [steps // 2, steps - 2]),
    "exponential": lambda optimizer, steps: lr.ExponentialLR(optimizer, 0.01 ** (1 / steps)),
    "polynomial": lambda optimizer, steps: lr.PolynomialLR(optimizer, steps, 2),
    "warm-up": lambda optimizer, steps: lr.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 5)),
    "sequential": lambda optimizer, steps: warm_up_then_cosine(optimizer, steps),
}
BY_EPOCH = {
    "step in epochs": lambda optimizer, epochs: lr.StepLR(optimizer, 2),
    "milestones in epochs": lambda optimizer, epochs: lr.MultiStepLR(optimizer, [1, 3]),
    "exponential in epochs": lambda optimizer, epochs: lr.ExponentialLR(optimizer, 0.5),
    "cosine in epochs": lambda optimizer, epochs: lr.CosineAnnealingLR(optimizer, epochs),
    "any function of the epoch": lambda optimizer, epochs: lr.LambdaLR(optimizer, lambda epoch: 1 - epoch / epochs),
    "sequential in epochs": lambda optimizer, epochs: warm_up_then_cosine(optimizer, epochs),
}
FACTORIES = BY_STEP | BY_EPOCH


@pytest.fixture
def train(network, points):
    def train(scheduler, out, **options):
        settings = {"optimizer": sgd, "epochs": EPOCHS, "batch_size": 20, "device": "cpu", "out": out, "resume": True}
        history = ft.fit(model := network(), points, points, scheduler=scheduler, **settings | options)
        rows = csv.DictReader((out / "metrics.csv").read_text().splitlines())
        return model.state_dict(), [float(row["learning_rate"]) for row in rows], history

    return train


@pytest.mark.parametrize("name", FACTORIES)
def test_each_is_stepped_as_it_expects_and_resumes_exactly(train, tmp_path, capsys, name):
    factory, optimizer, expected = FACTORIES[name], sgd([torch.zeros(1)]), []
    scheduler = factory(optimizer, EPOCHS * (STEPS_IN_EPOCH if name in BY_STEP else 1))
    for _ in range(EPOCHS * STEPS_IN_EPOCH if name in BY_STEP else EPOCHS):
        expected += [optimizer.param_groups[0]["lr"]] * (1 if name in BY_STEP else STEPS_IN_EPOCH)
        optimizer.step()
        scheduler.step()

    weights, rates, _ = train(factory, tmp_path, checkpoint_every=7)
    assert rates == pytest.approx(expected, rel=1e-5)
    assert f"stepped after each {'step' if name in BY_STEP else 'epoch'}" in capsys.readouterr().err
    (tmp_path / "checkpoints/step-000000012.safetensors").unlink()
    assert_close(train(factory, tmp_path)[:2], (weights, rates), **EXACT)


@pytest.mark.parametrize(("mode", "followed"), [("min", "val_loss"), ("max", "val_margin")])
def test_the_plateau_scheduler_follows_validation(train, tmp_path, mode, followed):
    def plateau(optimizer, steps=None):
        return lr.ReduceLROnPlateau(optimizer, mode, factor=0.5, patience=0, threshold=0.3)

    _, rates, history = train(plateau, tmp_path, epochs=8, metrics={"margin": lambda outputs, _: outputs.std()})
    scheduler, expected = plateau(optimizer := sgd([torch.zeros(1)])), []
    for epoch in history.epochs:
        expected += [optimizer.param_groups[0]["lr"]] * STEPS_IN_EPOCH
        scheduler.step(epoch.metrics[followed])
    assert rates == pytest.approx(expected, rel=1e-5)
    assert 1 < len(set(rates)) < 8


@pytest.mark.parametrize("name", ["cyclic", "warm-up", "step in epochs"])
def test_a_schedule_that_ignores_the_length_can_be_made_longer(train, tmp_path, name):
    train(FACTORIES[name], tmp_path / "short", epochs=2)
    assert_close(*(train(FACTORIES[name], tmp_path / run)[:2] for run in ("short", "long")), **EXACT)


@pytest.mark.parametrize(("name", "epochs"), [("one cycle", 3), ("cosine in epochs", 1), ("sequential", 2)])
def test_one_that_depends_on_it_cannot_and_nothing_changes(train, tmp_path, name, epochs):
    train(FACTORIES[name], tmp_path, epochs=epochs)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    with pytest.raises(InputError, match=r"another length \(steps \d, not 12\).*other learning rates"):
        train(FACTORIES[name], tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before


@pytest.mark.parametrize(
    "factory",
    [
        lambda optimizer: lr.LambdaLR(optimizer, lambda epoch: 0.95**epoch),
        lambda optimizer: lr.CosineAnnealingLR(optimizer, EPOCHS * STEPS_IN_EPOCH),
        lambda optimizer, length: lr.CosineAnnealingLR(optimizer, length),
        lambda optimizer, epochs: lr.OneCycleLR(optimizer, 0.1, epochs=epochs, steps_per_epoch=5),
        lr.CosineAnnealingLR,
    ],
)
def test_one_whose_unit_is_not_said_is_refused(train, tmp_path, factory):
    with pytest.raises(InputError, match="scheduler=lambda optimizer, steps: "):
        train(factory, tmp_path)


def test_a_changed_setting_is_named(train, tmp_path):
    train(lambda optimizer, epochs: lr.StepLR(optimizer, 2, 0.1), tmp_path)
    with pytest.raises(InputError, match=r"schedule gamma 0\.1, not 0\.5"):
        train(lambda optimizer, epochs: lr.StepLR(optimizer, 2, 0.5), tmp_path)
