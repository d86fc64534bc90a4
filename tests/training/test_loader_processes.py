"""Loading ahead of the step, where a DataLoader asks for it."""

import gc
import json
import os
import subprocess
import time

import psutil
import pytest
import torch
from loops import EXACT
from torch.testing import assert_close
from torch.utils.data import DataLoader, get_worker_info

import fulltilt as ft

pytestmark = pytest.mark.usefixtures("no_process_is_left")


class Slow:
    """Each process that reads it leaves a file."""

    def __init__(self, folder, seconds=0.003):
        self.folder, self.seconds, self.scale = folder, seconds, 1

    def __len__(self):
        return 160

    def __getitem__(self, index):
        (self.folder / f"{os.getpid()}.reader").touch()
        time.sleep(self.seconds)
        return self.scale * torch.randn(4) + self.extra(index), index % 3

    def extra(self, index):
        return 0


def readers(folder):
    return {int(file.stem) for file in folder.glob("*.reader")}


def weights(model, data, **options):
    ft.fit(model, data, device="cpu", **{"epochs": 2, "seed": 0} | options)
    return model.state_dict()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loaders_processes_do_all_the_reading_and_change_no_bit(network, tmp_path, persistent):
    data = Slow(tmp_path, 0)
    loader = DataLoader(data, 8, shuffle=True, num_workers=2, persistent_workers=persistent)
    ahead = weights(network(), loader, epochs=3)
    assert os.getpid() not in readers(tmp_path)
    assert len(readers(tmp_path)) == 1 + (2 if persistent else 6)  # one more reads the first batch ahead
    fewer = DataLoader(data, 8, shuffle=True, num_workers=int(persistent), persistent_workers=persistent)
    assert_close(ahead, weights(network(), fewer, epochs=3), **EXACT)


def test_a_slow_dataset_stays_in_this_process(network, tmp_path):
    weights(network(), Slow(tmp_path, 0.01), batch_size=8, epochs=1)
    assert readers(tmp_path) == {os.getpid()}


def test_a_change_between_epochs_reaches_the_processes(network, tmp_path):
    class Grow(ft.Callback):
        def on_epoch_end(self, training):
            data.scale *= 3

    results = []
    for processes in (0, 2):
        data = Slow(tmp_path, 0)
        results.append(weights(network(), DataLoader(data, 8, num_workers=processes), callbacks=[Grow()]))
    assert_close(*results, **EXACT)


def test_worker_init_fn_gets_the_users_dataset(network, tmp_path):
    def start(number):
        get_worker_info().dataset.folder = tmp_path

    weights(network(), DataLoader(Slow(None, 0), 8, num_workers=1, worker_init_fn=start))
    assert readers(tmp_path)


@pytest.mark.parametrize("asked", [False, True])
def test_a_datasets_exception_reaches_the_caller(network, tmp_path, asked):
    class Broken(Slow):
        def extra(self, index):
            return 1 / (not (tmp_path / "broken").exists())

    class Break(ft.Callback):
        def on_epoch_end(self, training):
            (tmp_path / "broken").touch()

    data = Broken(tmp_path)
    with pytest.raises(ZeroDivisionError):
        weights(network(), DataLoader(data, 8, num_workers=2) if asked else data, batch_size=8, callbacks=[Break()])


def test_sigterm_to_every_process_still_saves_the_run(network, tmp_path):
    class Preempt(ft.Callback):
        def on_step_end(self, training):
            if training.step == 5:
                loaders = readers(tmp_path) & {child.pid for child in psutil.Process().children()}
                subprocess.run(["sh", "-c", 'kill "$@"', "-", *map(str, [*loaders, os.getpid()])], check=True)
                time.sleep(0.2)

    with pytest.raises(SystemExit, match="143"):
        weights(network(), DataLoader(Slow(tmp_path), 8, num_workers=2), callbacks=[Preempt()], out=tmp_path / "run")
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "interrupted"
    assert (tmp_path / "run/checkpoints/step-000000006.safetensors").exists()


def test_running_out_of_memory_reloads_what_was_under_way(network, tmp_path):
    def short_of_memory(_, inputs):
        if torch.is_grad_enabled() and len(inputs[0]) > 4:
            raise torch.OutOfMemoryError

    model, loader = network(), DataLoader(Slow(tmp_path, 0), 8, num_workers=2)
    model.register_forward_pre_hook(short_of_memory)
    assert_close(weights(model, loader), weights(network(), loader, micro_batch_size=4), **EXACT)


class Collects(Slow):
    def extra(self, index):
        gc.collect()
        return 0


def test_a_loaders_processes_leave_their_parents_garbage_alone(network, tmp_path):
    class Cycle:
        def __del__(self):
            (tmp_path / f"{os.getpid()}.collector").touch()

    gc.disable()
    try:
        garbage = Cycle()
        garbage.itself = garbage
        del garbage
        weights(network(), DataLoader(Collects(tmp_path, 0), 2, num_workers=1), epochs=None, steps=1)
    finally:
        gc.enable()
    gc.collect()
    assert [file.stem for file in tmp_path.glob("*.collector")] == [str(os.getpid())]
