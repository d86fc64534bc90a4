"""What `fit` and the command line do on any accelerator: on a GPU here, and in test_second_device.py without one."""

import csv
import sys
from pathlib import Path

import example_data
import numpy as np
import pytest
import scenarios
import torch
import torch.nn.functional as F
from data_sets import read_splits
from loops import planned_batches
from torch import nn
from torch.testing import assert_close
from waits import noting_waits, steps_that_wait

import fulltilt as ft
from fulltilt.errors import DivergedError
from fulltilt.kinds.augmentation import Displacement
from fulltilt.tasks import batches
from fulltilt.tasks.batches import SampleSource
from fulltilt.tasks.task import Task
from fulltilt.training.batches import feeding
from fulltilt.training.batches.data import as_data
from fulltilt.training.step.late_reading import UnreadLosses
from fulltilt.training.step.rehearsal import Rehearsal
from fulltilt.training.step.validation import Validation

KINDS = {
    "pets": example_data.write_pictures,
    "words": example_data.write_clips,
    "beats": example_data.write_signals,
    "birds.csv": example_data.write_table,
}
# These draw nothing on the device, so they must end as on the CPU.
DRAWING_NOTHING = [
    *("class weights", "class weights in a function", "ignored labels", "soft targets", "regression", "mixup"),
    *("time before samples in the batch", "a language model's own loss", "a list with a dict for each sample"),
    *("a dataclass as the output", "a stream", "a weighted sampler", "a dataset that draws", "early stopping"),
    *("clipping and a schedule", "50 steps with batch norm", "unused layers", "instance norm"),
]


@pytest.fixture
def accelerator(request):
    return torch.device("second", 0) if "second_device" in sys.modules else request.getfixturevalue("cuda")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3))


def points(count):
    return scenarios.data(count, 5, dtype=torch.float32)


@pytest.mark.parametrize("name", DRAWING_NOTHING)
def test_fit_ends_as_on_the_cpu(accelerator, name):
    assert_close(scenarios.run(name, accelerator.type), scenarios.run(name), rtol=1e-6, atol=1e-8)


def test_a_tensor_on_the_wrong_device_is_noticed(accelerator):
    weights = torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        ft.fit(network(), points(8), loss=lambda output, y: F.cross_entropy(output, y, weights))


@pytest.mark.parametrize("is_resident", [True, False], ids=["resident", "copied"])
@pytest.mark.parametrize("path", KINDS)
def test_the_command_line_learns_each_kind_of_data(accelerator, cli, monkeypatch, path, is_resident):
    monkeypatch.setattr(feeding, "RESIDENT_SHARE", 0.1 * is_resident)
    KINDS[path]()
    result = cli("train", path, "--steps", 24, "--workers", 1, "--out", "run")
    assert result.status == 0, result.err
    assert f"Device: {accelerator.type}" in result.err
    first, *_, last = csv.DictReader(Path("run/metrics.csv").read_text().splitlines())
    assert float(last["train_loss"]) < 0.7 * float(first["train_loss"])
    assert cli("evaluate", "run", path).status == 0


def augmented_source(path):
    KINDS[path]()
    splits = read_splits(path)
    task = Task.learn(splits.encoding, splits.train)
    recipe = task.learning.recipe(nn.Identity(), task.encoding, splits.train, balance=False)
    return SampleSource(task, splits.train, recipe.augmentation), splits.train.take(slice(None))


@pytest.mark.parametrize("room", [1, 9], ids=["for the bytes", "for an epoch too"])
@pytest.mark.parametrize("path", KINDS)
def test_the_device_prepares_the_batches_that_the_cpu_would(accelerator, cli, monkeypatch, path, room):
    source, stored = augmented_source(path)
    monkeypatch.setattr(batches, "_VALUES_IN_CHUNK", 7 * stored[0].size)
    size = stored.size * min(stored.itemsize, 4)
    assert source.resident(accelerator, size - 1) is None
    resident, rows = source.resident(accelerator, room * size), np.array([30, 2, 39, 7])
    wanted = [source.gather(rows, epoch) for epoch in (1, 2)]
    monkeypatch.delattr(Task, "prepare")  # the CPU's way
    with noting_waits(accelerator) as waits:
        found = [resident.gather(rows, epoch) for epoch in (1, 2)]
    assert (waits, found[0][0].device) == ([], accelerator)
    assert_close([[part.cpu() for part in batch] for batch in found], [list(batch) for batch in wanted])


def test_an_epoch_whose_preparing_ran_out_of_memory_is_prepared_again(accelerator, cli, monkeypatch):
    source, _ = augmented_source("pets")
    resident, rows = source.resident(accelerator, 1 << 30), np.arange(8)
    resident.gather(rows, 1)

    def run_out(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Displacement, "apply", run_out)
        with pytest.raises(torch.OutOfMemoryError):
            resident.gather(rows, 2)
    assert_close(resident.gather(rows, 2)[0].cpu(), source.gather(rows, 2)[0])


@pytest.mark.parametrize(
    "options",
    [{}, {"micro_batch_size": 2}, {"clip_norm": 0.5, "loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))}],
    ids=["plain", "micro-batches", "clipping and class weights"],
)
def test_the_host_waits_only_when_good_weights_are_copied(accelerator, tmp_path, options):
    with steps_that_wait(accelerator) as numbers:
        history = ft.fit(network(), points(400), steps=75, batch_size=4, workers=1, out=tmp_path, **options)
    assert [number for number in numbers if number > 50] == [52, 57, 63, 69, 75]  # a tenth apart, and the last
    assert (len(history.losses), history.samples) == (75, 300)


def test_the_command_lines_steps_do_not_wait_either(accelerator, cli):
    example_data.write_table()
    with steps_that_wait(accelerator) as numbers:
        assert cli("train", "birds.csv", "--steps", 64, "--batch-size", 2, "--workers", 1).status == 0
    assert [number for number in numbers if number > 50] == [52, 57, 63, 64]


def test_validation_waits_no_more_for_more_batches(accelerator, monkeypatch):
    counts, run = [], Validation.run

    def noting_run(*arguments):
        with noting_waits(accelerator) as waits:
            figures = run(*arguments)
        counts.append(len(waits))
        return figures

    monkeypatch.setattr(Validation, "run", noting_run)
    metrics = {"right": lambda outputs, targets: (outputs.argmax(1) == targets).float().mean()}
    for samples in (4, 80):
        _, epoch = ft.fit(
            network(), points(8), points(samples), epochs=2, batch_size=4, metrics=metrics, workers=1
        ).epochs
        assert epoch.metrics["val_right"] == pytest.approx(epoch.val_accuracy)
    # One for each type among the sums, and one for the metrics. The very first batch has its labels checked too.
    assert counts == [6, 4, 6, 4]


def test_a_loss_that_is_read_late_still_names_its_step(accelerator, tmp_path):
    (x, y), model = points(400), network()
    x[planned_batches(400, 4)[66][0], 0] = torch.inf
    with steps_that_wait(accelerator), pytest.raises(DivergedError, match=r"NaN at step 67.*after step 62") as caught:
        ft.fit(model, (x, y), batch_size=4, workers=1, out=tmp_path, seed=0)
    assert caught.value.step == 67
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert (tmp_path / "metrics.csv").read_text().splitlines()[-1].startswith("66,")


def test_a_loss_whose_memory_is_reused_is_kept_for_each_step(accelerator):
    unread, loss = UnreadLosses(), torch.zeros((), device=accelerator)
    for value in (1, 2):
        unread.add(loss.fill_(value))
    assert unread.read() == [1, 2]


def test_a_callback_sees_every_step_with_its_loss(accelerator):
    seen = []

    class Looks(ft.Callback):
        def on_step_end(self, training):
            seen.append(training.history.losses[-1])

    assert ft.fit(network(), points(160), batch_size=4, workers=1, callbacks=[Looks()]).losses == seen
    assert len(seen) == 40


def test_checkpoints_fall_on_the_steps_that_were_asked_for(accelerator, tmp_path):
    with steps_that_wait(accelerator):
        ft.fit(network(), points(400), batch_size=4, steps=58, workers=1, out=tmp_path, checkpoint_every=55)
    assert sorted(int(file.stem.removeprefix("step-")) for file in (tmp_path / "checkpoints").iterdir()) == [55, 58]


def test_a_forward_pass_is_timed_without_changing_the_model(accelerator):
    model, data = network().to(accelerator), as_data(points(64), "train", batch_size=64, seed=0, has_own_loss=False)
    launching, computing = Rehearsal(model, feeding.Feeder(data, accelerator, torch.float32), 8).time_for(32)
    assert 0 < launching < computing
    assert model[1].num_batches_tracked == 0
