import errno
import json
import logging
import os
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial
from subprocess import PIPE
from unittest.mock import Mock

import killed_runs
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from loops import Centres
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.testing import assert_close

import fulltilt as ft
from fulltilt.errors import InputError
from fulltilt.training import loop
from fulltilt.training.runs import checkpoints, state_file
from fulltilt.training.runs.folder import RunFolder
from fulltilt.training.strategies.sync import Sync

EXACT = {"rtol": 0, "atol": 0}


def build():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.SiLU(), nn.Dropout(0.2), nn.Flatten(), nn.Linear(1152, 3)]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


class Noisy:
    """50 samples, 5 steps for an epoch. The caller gets a signal as it loads the batch of step `stop_at`."""

    def __init__(self, stop_at=None, number=signal.SIGINT, rows=10):
        generator = torch.Generator().manual_seed(0)
        self.inputs = torch.randn(50, 3, 8, 8, generator=generator)
        self.caller, self.number, self.seen = os.getpid(), number, []
        self.last_read = stop_at and 10 + (stop_at - 1) * rows  # the first batch is read ahead, whole

    def __len__(self):
        return 50

    def __getitem__(self, index):
        self.seen.append(index)
        if len(self.seen) == self.last_read and os.getpid() == self.caller:
            os.kill(self.caller, self.number)
        return self.inputs[index] + 0.1 * torch.randn(3, 8, 8), index % 3


def train(out, data=None, model=None, **options):
    model = model or build()
    settings = {"optimizer": partial(torch.optim.SGD, lr=0.01, momentum=0.9), "steps": 20, "batch_size": 10, "seed": 0}
    history = ft.fit(model, data or Noisy(), Noisy(), device="cpu", out=out, **settings | options)
    return model.state_dict(), history


def stop(out, step, rows=10, **options):
    with pytest.raises(KeyboardInterrupt):
        train(out, Noisy(step, rows=rows), **options)


def saved_steps(run):
    return sorted(int(file.stem[5:]) for file in run.glob("checkpoints/*.safetensors"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run, data = tmp_path_factory.mktemp("unbroken"), Noisy()
    weights, history = train(run, data)
    return {"weights": weights, "history": history, "seen": data.seen, "metrics": (run / "metrics.csv").read_text()}


@pytest.mark.parametrize("step", [4, 5, 6, 7], ids=["before an epoch's end", "at it", "after it", "mid-epoch"])
def test_a_resumed_run_goes_on_with_the_next_sample_to_the_same_bits(unbroken, tmp_path, step):
    stop(tmp_path, step)
    assert saved_steps(tmp_path)[-1] == step
    weights, history = train(tmp_path, data := Noisy(), resume=True)
    assert data.seen[10:] == unbroken["seen"][10 * step :]  # after the batch that identifies the data
    assert_close(weights, unbroken["weights"], **EXACT)
    assert history == unbroken["history"]
    assert (tmp_path / "metrics.csv").read_text() == unbroken["metrics"]
    assert len(list((tmp_path / "tensorboard").iterdir())) == 1


def test_sigterm_saves_first_and_then_reaches_the_callers_handler(tmp_path):
    saved_by_then = []
    before = signal.signal(signal.SIGTERM, lambda *_: saved_by_then.extend(saved_steps(tmp_path)))
    try:
        with pytest.raises(SystemExit, match="143"):
            train(tmp_path, Noisy(3, signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert saved_by_then[-1] == 3


def test_a_run_from_three_workers_goes_on_with_two_and_ends_on_one(unbroken, tmp_path):
    stop(tmp_path, 7, rows=4, workers=3)
    stop(tmp_path, 7, rows=5, workers=2, resume=True)
    assert saved_steps(tmp_path)[-1] == 13
    weights, history = train(tmp_path, resume=True)
    assert_close(weights, unbroken["weights"], rtol=1e-3, atol=1e-5)
    assert history.losses == pytest.approx(unbroken["history"].losses, rel=1e-3)
    assert [epoch.step for epoch in history.epochs] == [5, 10, 15, 20]


@pytest.mark.parametrize("strategy", ["sync", "local-sgd"])
def test_two_workers_resume_to_the_same_bits(tmp_path, strategy):
    options = {"workers": 2, "strategy": strategy, "optimizer": torch.optim.Adam, "checkpoint_every": 10}
    expected, _ = train(tmp_path, **options)
    (tmp_path / "checkpoints/step-000000020.safetensors").unlink()
    assert_close(train(tmp_path, resume=True, **options)[0], expected, **EXACT)


def test_float16_resumes_with_its_loss_scale(network, points, tmp_path):
    def weights(**options):
        model = network(nn.BatchNorm1d(16))
        loss = partial(lambda output, targets: 50 * nn.functional.cross_entropy(output, targets))
        ft.fit(model, points, loss=loss, precision="float16", steps=20, out=tmp_path, checkpoint_every=10, **options)
        return model.state_dict()

    expected = weights(device="cpu")
    assert 0 < expected["1.num_batches_tracked"] < 20  # the first steps overflowed, and left the statistics alone
    (tmp_path / "checkpoints/step-000000020.safetensors").unlink()
    assert_close(weights(device="cpu", resume=True), expected, **EXACT)


@pytest.mark.parametrize("job", ["plain", "ordinary_script"])
def test_twenty_kills_at_random_moments_change_nothing(python, tmp_path, job):
    done = python(killed_runs.__file__, job, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    assert done.status == 0, done.err
    assert "damaged" not in done.err
    assert ("has not improved" in done.err) == (job == "ordinary_script")
    for name in ("weights.safetensors", "metrics.csv", "beside"):
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()


@pytest.mark.parametrize(
    "damage",
    [lambda whole: whole[: len(whole) // 2], lambda whole: b"", lambda whole: whole[:-99] + b"\x55" + whole[-98:]],
    ids=["cut in half", "empty", "one byte"],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(unbroken, tmp_path, caplog, capsys, damage):
    stop(tmp_path, 7, checkpoint_every=3)
    assert saved_steps(tmp_path) == [6, 7]
    newest = tmp_path / "checkpoints/step-000000007.safetensors"
    newest.write_bytes(damage(newest.read_bytes()))
    assert_close(train(tmp_path, resume=True)[0], unbroken["weights"], **EXACT)
    assert f"{newest} is damaged" in caplog.text
    assert "Resuming after step 6" in capsys.readouterr().err


def test_a_full_disk_keeps_the_last_good_checkpoint(unbroken, tmp_path, caplog):
    stop(tmp_path, 3)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))  # room for the weights, not for a checkpoint
    try:
        with caplog.at_level(logging.WARNING):
            stop(tmp_path, 6, resume=True, checkpoint_every=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caplog.text.count("File too large. That of step 3 is kept") == 1
    assert [file.name for file in (tmp_path / "checkpoints").iterdir()][-1:] == ["step-000000003.safetensors"]
    assert_close(train(tmp_path, resume=True)[0], unbroken["weights"], **EXACT)


@pytest.mark.parametrize("every", [1, 2], ids=["a checkpoint", "the weights"])
def test_on_a_full_disk_the_spare_checkpoint_makes_room(tmp_path, monkeypatch, every):
    sync = os.fsync

    def sync_with_room_for_two(file):
        if len(list(tmp_path.rglob("*.safetensors*"))) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(file)

    monkeypatch.setattr(os, "fsync", sync_with_room_for_two)
    train(tmp_path, steps=4, checkpoint_every=every)
    assert saved_steps(tmp_path) == [4]
    assert (tmp_path / "weights.safetensors").exists()


def test_a_write_that_fails_once_is_tried_again(tmp_path, monkeypatch):
    failures, write = [OSError(errno.EIO, "Input/output error")], checkpoints.write_whole

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        write(*arguments)

    monkeypatch.setattr(checkpoints, "write_whole", flaky)
    train(tmp_path, steps=3, checkpoint_every=1)
    assert saved_steps(tmp_path) == [2, 3]


def shifted():
    data = Noisy()
    data.inputs += 0.01
    return data


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: {"batch_size": 25}, "batch size 10, not 25"),
        (lambda: {"seed": 1}, "seed 0, not 1"),
        (lambda: {"steps": 10}, "steps 20, not 10"),
        (lambda: {"clip_norm": 1}, "clip_norm None, not 1"),
        (lambda: {"scheduler": lambda optimizer, epochs: StepLR(optimizer, 1)}, "schedule constant, not StepLR"),
        (lambda: {"optimizer": partial(torch.optim.SGD, lr=0.5)}, "learning rate 0.01, not 0.5; momentum 0.9, not 0"),
        (lambda: {"loss": nn.NLLLoss()}, "loss cross_entropy, not NLLLoss"),
        (lambda: {"model": build().append(nn.ReLU())}, "other layers"),
        (lambda: {"data": shifted()}, "other training inputs"),
    ],
)
def test_other_data_or_settings_are_refused_by_name(tmp_path, change, named):
    stop(tmp_path, 2)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    with pytest.raises(InputError, match=f"cannot be resumed.*{named}"):
        train(tmp_path, resume=True, **change())
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before


def test_one_changed_value_in_an_array_is_noticed(network, points, tmp_path):
    ft.fit(network(), points, out=tmp_path)
    points[0][41, 2] += 1e-3
    with pytest.raises(InputError, match="other training inputs"):
        ft.fit(network(), points, out=tmp_path, resume=True)


def test_a_dataset_with_a_generator_of_its_own_can_be_resumed(network, tmp_path):
    class Unseeded(list):
        def __getitem__(self, index):
            return torch.tensor(list(os.urandom(4))) / 255, index % 3

    first = ft.fit(network(), Unseeded(range(9)), out=tmp_path)
    assert ft.fit(network(), Unseeded(range(9)), out=tmp_path, resume=True) == first


def test_a_run_with_no_checkpoint_yet_starts_again(unbroken, tmp_path):
    (tmp_path / "run.json").touch()
    assert_close(train(tmp_path, resume=True)[0], unbroken["weights"], **EXACT)


def test_resuming_replaces_nothing_that_it_could_not_make_again(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="is not a run"):
        train(tmp_path, resume=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_finished_run_whose_checkpoints_were_deleted_keeps_its_weights(tmp_path):
    train(tmp_path, steps=2)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(InputError, match="is finished"):
        train(tmp_path, steps=2, resume=True)


def test_two_processes_cannot_train_one_run(tmp_path):
    run = RunFolder.create(tmp_path)
    run.lock()
    with pytest.raises(InputError, match="Another process is training"):
        train(tmp_path, resume=True)
    run.unlock()


def test_a_child_that_outlives_a_killed_run_does_not_hold_it(tmp_path):
    script = """if True:
        import os, pathlib, sys
        from fulltilt.training.runs.folder import RunFolder
        run = RunFolder.create(pathlib.Path(sys.argv[1]))
        run.lock()
        if os.fork() == 0:
            print(flush=True)
            sys.stdin.read()
        os._exit(0)"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdin=PIPE, stdout=PIPE) as killed:
        assert killed.stdout.readline()
        killed.wait()
        assert len(train(tmp_path, steps=2, resume=True)[1].losses) == 2


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_still_trains(tmp_path, monkeypatch, code):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(code, "no locks")))
    (tmp_path / ".lock").touch()
    train(tmp_path, steps=2)
    assert saved_steps(tmp_path) == [2]


def test_without_a_seed_a_run_goes_on_with_the_one_that_it_stored(unbroken, tmp_path):
    stop(tmp_path, 7)
    assert_close(train(tmp_path, resume=True, seed=None)[0], unbroken["weights"], **EXACT)


def test_a_checkpoint_without_the_losss_weights_goes_on(network, points, tmp_path):
    def train(epochs, is_trained):
        loss = Centres().requires_grad_(is_trained)
        ft.fit(network().double(), points, loss=loss, epochs=epochs, out=tmp_path, resume=True)
        return loss.doubt

    assert train(1, False) == 0 != train(2, True)


@pytest.mark.parametrize("claim", [RunFolder.create, RunFolder.reopen])
def test_a_folder_with_only_a_lock_file_counts_as_empty(tmp_path, claim):
    (tmp_path / ".lock").touch()
    assert claim(tmp_path).settings_file.exists()


def test_settings_may_be_large_and_hold_nan(tmp_path):
    RunFolder.create(tmp_path).update(labels="x" * 5_000_000, loss=float("nan"))
    assert str(RunFolder.open(tmp_path).settings["loss"]) == "nan"


def test_a_newer_checkpoint_is_refused_and_kept(tmp_path):
    stop(tmp_path, 2)
    newer = tmp_path / "checkpoints/step-000000009.safetensors"
    safetensors.torch.save_file({}, newer, {"format_version": "2"})
    with pytest.raises(InputError, match="format 2, from a newer fulltilt"):
        train(tmp_path, resume=True)
    assert newer.exists()


def test_an_optimizer_that_cannot_be_stored_still_trains(network, points, tmp_path, caplog):
    def optimizer(parameters):
        return torch.optim.SGD([{"params": parameters, "callback": print}], 0.1)

    ft.fit(network(), points, optimizer=optimizer, steps=3, out=tmp_path, checkpoint_every=1)
    assert caplog.text.count("gets no checkpoints") == 1
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "finished"


@pytest.mark.parametrize("steps", [7, 10], ids=["mid-epoch", "at an epoch's end"])
def test_a_finished_run_goes_on_to_the_bits_of_a_longer_one(unbroken, tmp_path, steps):
    train(tmp_path, steps=steps)
    weights, history = train(tmp_path, steps=None, epochs=4, resume=True)
    assert_close(weights, unbroken["weights"], **EXACT)
    assert history == unbroken["history"]
    assert (tmp_path / "metrics.csv").read_text() == unbroken["metrics"]
    assert train(tmp_path, resume=True)[1] == history


def test_a_run_that_is_out_of_time_is_validated_and_can_go_on(unbroken, tmp_path, capsys):
    _, short = train(tmp_path, max_seconds=1e-9)
    assert [(epoch.step, epoch.val_loss > 0) for epoch in short.epochs] == [(1, True)]
    assert "Stopped after step 1: its 1e-09 seconds have passed" in capsys.readouterr().err
    weights, history = train(tmp_path, resume=True)
    assert_close(weights, unbroken["weights"], **EXACT)
    assert history == unbroken["history"]


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
keys = st.integers() | st.sampled_from(["tensor", "dict", "tuple"])


@given(st.recursive(leaves, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner)))
def test_plain_values_come_back_as_they_were(value):
    assert repr(state_file.decode(state_file.encode(value))) == repr(value)


@given(st.data())
def test_a_changed_byte_never_gives_other_values(data):
    state = {"a": torch.arange(6.0).view(2, 3).T, "b": [torch.tensor(1j), torch.eye(2).to_sparse(), torch.ones(0)]}
    content = bytearray(state_file.encode(state))
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(0, 255))
    try:
        found = state_file.decode(bytes(content))
    except ValueError:
        assert content != state_file.encode(state)
    else:
        assert_close(found, state, **EXACT)


def test_quick_steps_that_share_a_round_train_and_save_as_watched_ones_do(tmp_path, monkeypatch):
    class Watcher(ft.Callback):
        def on_step_end(self, training):
            pass

    def run(out, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 2))
        points = torch.randn(600, 4), torch.randint(2, (600,))
        settings = {"batch_size": 4, "epochs": 3, "checkpoint_every": 37, "device": "cpu", "out": tmp_path / out}
        history = ft.fit(model, points, scheduler=lambda each, steps: StepLR(each, 50), **settings, **options)
        return history.losses, model.state_dict()

    lengths, saved, run_round = [], [], Sync.run_round
    monkeypatch.setattr(loop, "_LONGEST_ROUND", 1000)  # however slow this machine is
    monkeypatch.setattr(Sync, "run_round", lambda *given: lengths.append(len(given[1])) or run_round(*given))
    monkeypatch.setattr(checkpoints.Checkpoints, "save", lambda _, step, content: saved.append(step))
    shared = run("shared")
    assert max(lengths) > 20
    assert saved == [*range(37, 450, 37), 450]
    lengths.clear()
    assert_close(run("watched", callbacks=[Watcher()]), shared, **EXACT)
    assert set(lengths) == {1}
