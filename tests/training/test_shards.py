"""Workers on one host each update a shard of the weights, which must change no bit and show nowhere."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fulltilt as ft
from fulltilt.engine.step import SplitStep
from fulltilt.training.runs import state_file
from fulltilt.training.workers import shared_memory

pytestmark = pytest.mark.slow

OPTIMIZERS = {
    "adam": partial(torch.optim.AdamW, lr=0.01, amsgrad=True),
    "sgd": partial(torch.optim.SGD, lr=0.1),
    "several": lambda p: [torch.optim.SGD(p[:3], 0.1, 0.9), torch.optim.Adam(p[3:])],
}


class Net(nn.Module):
    """Its last bias is first used in a late step, and then only by some samples."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 9, 3), nn.Tanh(), nn.Flatten(), nn.Linear(81, 37), nn.Linear(37, 3))
        self.body.to(memory_format=torch.channels_last)
        self.late = nn.Parameter(torch.zeros(3))

    def forward(self, x):
        is_marked = x[:, :1, 0, 0] == 9
        return self.body(x) + self.late * is_marked if is_marked.any() else self.body(x)


class Looks(ft.Callback):
    def __init__(self):
        self.seen = []

    def on_epoch_end(self, training):
        gradients = [each.grad for each in training.model.parameters()]
        self.seen.append(state_file.decode(state_file.encode([gradients, training.optimizer.state_dict()])))
        training.model.body[0].requires_grad_(training.epoch != 1)


def train(folder, name):
    torch.manual_seed(0)
    x, y, model, looks = torch.randn(84, 3, 5, 5), torch.randint(3, (84,)), Net(), Looks()
    x[50, 0, 0, 0] = 9
    loader = torch.utils.data.DataLoader(list(zip(x, y, strict=True)), 12)
    options = {"epochs": 3, "callbacks": [looks], "seed": 0, "device": "cpu", "checkpoint_every": 10}
    if name == "sgd":  # class weights scale the gradients between their exchange and the update
        options["loss"] = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0, 0.5]))
    ft.fit(model, loader, optimizer=OPTIMIZERS[name], out=folder, **options)
    stored = state_file.decode(Path(folder, "checkpoints/step-000000020.safetensors").read_bytes())
    return model.state_dict(), looks.seen, stored["optimizers"]


def main(folder):
    found = {}
    for name in OPTIMIZERS:
        with mock.patch.object(SplitStep, "update", autospec=True, side_effect=SplitStep.update) as whole_update:
            sharded = train(folder / f"sharded-{name}", name)
        with mock.patch.object(SplitStep, "partial_update", return_value=None):
            whole = train(folder / f"whole-{name}", name)
        with mock.patch.object(shared_memory, "can_share", return_value=False):
            found[name] = sharded, whole, train(folder / f"gloo-{name}", name), whole_update.call_count
    torch.save(found, folder / f"{ft.launchers.launched().rank}.pt")


def without_text(value):
    if isinstance(value, dict):
        return {key: without_text(item) for key, item in value.items() if key != "param_groups"}
    return list(map(without_text, value)) if isinstance(value, list | tuple) else value


def test_shards_give_the_bits_of_whole_updates(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, "--nproc-per-node=3", __file__, tmp_path], capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()[-6000:]
    for rank in range(3):
        for sharded, whole, by_gloo, whole_updates in without_text(torch.load(tmp_path / f"{rank}.pt")).values():
            assert whole_updates <= 7  # of 21
            assert_close(sharded, whole, rtol=0, atol=0)
            assert_close(sharded, by_gloo, rtol=1e-3, atol=1e-5)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
