import copy
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from compare import on_kernels
from torch import nn

import fulltilt as ft
from fulltilt import _native


def network():
    return nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(14), nn.Flatten())


def batch(size=8):
    return torch.randn(size, 3, 16, 16), torch.randint(32, (size,))


@pytest.mark.parametrize("prepare", [lambda model: model, ft.accelerate])
def test_a_step_returns_the_loss_and_leaves_fresh_gradients(prepare):
    model = prepare(network())
    plain, kind = copy.deepcopy(model), type(model)
    step = ft.TrainStep(model, F.cross_entropy, torch.optim.SGD(model.parameters(), 0.0))
    step(*batch())
    x, y = batch()
    with on_kernels("conv2d batch_norm+relu+max_pool2d"):
        loss = step(x, y)
    wanted = F.cross_entropy(plain(x), y)
    wanted.backward()
    assert not loss.requires_grad
    assert type(model) is kind
    torch.testing.assert_close((loss, model[0].weight.grad), (wanted.detach(), plain[0].weight.grad))


def test_an_optimizer_that_needs_a_closure():
    model, data = network(), batch()
    step = ft.TrainStep(model, F.cross_entropy, torch.optim.LBFGS(model.parameters(), max_iter=5))
    assert step(*data) > 2 * step(*data)


def test_arguments_in_the_wrong_order_are_refused():
    model = network()
    with pytest.raises(TypeError, match="in that order"):
        ft.TrainStep(model, torch.optim.Adam(model.parameters()), F.cross_entropy)


def test_memory_is_reused_when_batch_sizes_vary():
    model = network()
    step = ft.TrainStep(model, F.cross_entropy, torch.optim.Adam(model.parameters()))
    step(*batch(200))
    held = _native.arena_resident_bytes()
    for size in torch.randint(2, 200, (60,)).tolist():
        step(*batch(size))
    assert _native.arena_resident_bytes() <= 1.1 * held


@ft.accelerate
def zeros_from_the_arena(count):
    return torch.zeros(1).expand(count) * 1


def test_memory_that_is_no_longer_needed_goes_back_and_what_is_in_use_stays():
    large = zeros_from_the_arena(50_000_000)
    kept = zeros_from_the_arena(3_000_000).fill_(7)
    last = zeros_from_the_arena(100_000_000)
    held = _native.arena_resident_bytes()
    del large, last
    for _ in range(20_000):
        zeros_from_the_arena(20_000)
    assert _native.arena_resident_bytes() < held - 350_000_000
    assert (kept == 7).all()


def test_running_out_of_memory_is_an_error_not_a_crash():
    with pytest.raises(MemoryError):
        zeros_from_the_arena(2**50)


DISTRIBUTED = """
import copy, sys, torch, torch.distributed as dist, torch.nn.functional as F, fulltilt as ft
from torch import nn
from compare import logged

def work(rank):
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.Tanh(), nn.Conv2d(32, 8, 14), nn.Flatten())
    before, after, stepped = (copy.deepcopy(plain) for _ in range(3))
    wrap = nn.parallel.DistributedDataParallel
    models = [wrap(plain), wrap(ft.accelerate(before)), ft.accelerate(wrap(after)), wrap(stepped)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in models]
    step = ft.TrainStep(models[3], F.cross_entropy, optimizers[3])
    torch.manual_seed(rank)
    for _ in range(3):
        x, y = torch.randn(8, 3, 16, 16), torch.randint(8, (8,))
        for model, optimizer in zip(models, optimizers):
            with logged() as log:
                if model is models[3]:
                    step(x, y)
                else:
                    optimizer.zero_grad()
                    F.cross_entropy(model(x), y).backward()
                    optimizer.step()
            assert log.kernels == ([] if model is models[0] else ["conv2d", "batch_norm+tanh", "conv2d"])
    for model in (before, after, stepped):
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
"""


def test_distributed_data_parallel_in_two_processes(python, tmp_path):
    (tmp_path / "train.py").write_text(DISTRIBUTED)
    loopback = "lo0" if torch.backends.mps.is_built() else "lo"
    path = os.pathsep.join(sys.path)
    result = python(
        "train.py", tmp_path / "rendezvous", PYTHONPATH=path, GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1"
    )
    assert result.status == 0, result.err
