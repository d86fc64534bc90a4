"""Tests that take `device` run twice: on a GPU, and on the CPU with a stand-in for CUDA's graphs."""

import logging
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fulltilt.engine import step
from fulltilt.engine.gpu import recorder

WAITING_CALLS = {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default}


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.namespace == "aten":
            self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.no_grad():
            for function, args, kwargs, recorded in self.calls:
                for old, new in zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)


class StandIn:
    """Like a CUDA graph, it repeats the same calls on the same memory and runs no Python of the model's.

    It shows that the decisions around a graph are right. It shows nothing about CUDA.
    """

    device, generator = torch.device("cpu"), torch.default_generator

    def record(self, work):
        with Tape() as tape:
            result = work()
        # A graph knows addresses, not tensors, so it does not follow an assignment to `.data`.
        tape.calls = [(f, *torch.utils._pytree.tree_map_only(torch.Tensor, alias, rest)) for f, *rest in tape.calls]
        return tape.replay, result

    @contextmanager
    def noting_waits(self):
        waits = []
        with Tape() as tape:
            yield waits
        waits += [str(function) for function, *_ in tape.calls if function in WAITING_CALLS]


def alias(tensor):
    return tensor.data


@pytest.fixture
def cuda(monkeypatch):
    if not torch.cuda.is_available() or torch.version.hip:
        pytest.skip("PyTorch sees no NVIDIA GPU")
    # Without TF32, so that layouts and algorithms differ by rounding only.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return torch.device("cuda", 0)


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    monkeypatch.setattr(step, "recorder_for", lambda device: StandIn())
    return StandIn.device


@pytest.fixture
def recorder_class(device):
    return recorder.CudaRecorder if device.type == "cuda" else StandIn


@pytest.fixture
def replays(recorder_class, monkeypatch):
    """For each graph that was recorded, in order, how often it was replayed after its check."""
    counts, record = [], recorder_class.record

    def counting_record(self, work):
        replay, result = record(self, work)
        index = len(counts)
        counts.append(-1)

        def counting_replay():
            counts[index] += 1
            replay()

        return counting_replay, result

    monkeypatch.setattr(recorder_class, "record", counting_record)
    return counts


@pytest.fixture
def notices(caplog):
    caplog.set_level(logging.WARNING, "fulltilt")
    return lambda: [record.getMessage() for record in caplog.records if record.name.startswith("fulltilt")]
