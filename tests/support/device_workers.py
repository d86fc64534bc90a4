"""Runs the scenarios on a device, alone or under torchrun. The arguments are a folder and "cuda" or "second"."""

import os
import sys
import types
from itertools import pairwise
from pathlib import Path
from unittest import mock

import scenarios
import torch
from torch import nn
from waits import steps_that_wait

import fulltilt as ft
from fulltilt.engine.sharding import norm
from fulltilt.training.workers import backends, joining, placement
from fulltilt.training.workers.process_group import ProcessGroup

NAMES = [
    *("uneven shares", "ignored labels", "class weights", "class weights in a function", "summed loss", "regression"),
    *("contrastive loss", "outputs that are not by sample", "padded, with an idle worker", "micro-batches"),
    *("a last batch of two", "buckets between batch norms, with an idle worker", "reentrant checkpointing"),
    *("unused layers", "noise", "uncaptured code", "short of memory", "a callback that unfreezes and stops"),
    *("a language model's own loss", "a stream", "clipping and a schedule", "21 validation samples"),
    *("short of memory in a later step", "layers that come and go", "an idle worker in a later step"),
]
LOOSE = ("local-sgd", "parameter-server")

launches = []


class Noting:
    """Stands in front of the devices' communicator."""

    def __init__(self, communicator, as_its_own):
        self._communicator, self._as_its_own = communicator, as_its_own

    def allreduce(self, tensors):
        launches.append(("allreduce", tensors[0].numel(), str(tensors[0].dtype)))
        return self._launched(self._communicator.allreduce([self._as_its_own(tensors[0])]), tensors)

    def broadcast(self, tensor, source):
        launches.append(("broadcast", *tensor.shape))
        return self._launched(self._communicator.broadcast(self._as_its_own(tensor), source), tensor)

    def _launched(self, work, kept):
        return types.SimpleNamespace(wait=work.wait, is_completed=work.is_completed, kept=kept)


def use_device(device):
    """All workers share it."""
    placement._devices = lambda first, ranks, launch: (device,) * ranks.local_size
    joining._name_of_gpu = lambda device: None
    if device.type == "cuda":  # NCCL allows that to workers that it takes for different hosts
        os.environ.update(NCCL_HOSTID=f"worker-{os.environ.get('RANK')}", NCCL_NET="Socket")
    else:
        norm.AUTOGRAD_KEYS.append("AutogradPrivateUse1")

    def connect(store, ranks, _, address):
        is_cuda = device.type == "cuda"
        real = backends.connect(store, ranks, device if is_cuda else torch.device("cpu"), address)
        noting = Noting(real.bulk, (lambda tensor: tensor) if is_cuda else sys.modules["second_device"].on_cpu)
        return types.SimpleNamespace(
            store=real.store, host=real.host, bulk=noting, abort=real.abort, has_failed=real.has_failed
        )

    joining.connect = connect


def waiting_steps(device):
    torch.manual_seed(0)
    model = scenarios.mlp(nn.BatchNorm1d(16))
    with steps_that_wait(device) as numbers:
        ft.fit(model, scenarios.data(600, 5), loss=scenarios.contrastive, steps=60, batch_size=8, device=device.type)
    return numbers


def messages_in_a_step(device, layers):
    """Those between the hosts, in each of ten late steps."""
    model = scenarios.mlp(*(nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)) for _ in range(layers)))
    counts, messages, swap = [], [], ProcessGroup._swap

    def loss(output, targets):
        counts.append(len(messages))
        return nn.functional.cross_entropy(output, targets)

    with mock.patch.object(ProcessGroup, "_swap", lambda *given: messages.append(1) or swap(*given)):
        ft.fit(model, scenarios.data(600, 5), loss=loss, steps=45, batch_size=12, device=device.type)
    return [after - before for before, after in pairwise(counts[-11:])]


def main(folder, device_type):
    if device_type == "second":
        import second_device  # noqa: F401
    use_device(device := torch.device(device_type, 0))
    torch.backends.cudnn.allow_tf32 = False
    results = {name: scenarios.run(name, device_type) for name in NAMES}
    found = {
        "results": results,
        "images": scenarios.run("on the kernels", device_type),
        "loose": [scenarios.run("a last batch of two", device_type, strategy=name)["after"] for name in LOOSE],
        "waiting steps": waiting_steps(device),
        "messages": [messages_in_a_step(device, layers) for layers in (1, 6)],
        "launches": launches,
    }
    torch.save(found, Path(folder, f"{os.environ.get('RANK', 'alone')}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
