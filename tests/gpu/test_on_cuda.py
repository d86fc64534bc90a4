"""What only a real GPU can show."""

import copy
import os
import signal
import subprocess
import types
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import Subset, TensorDataset

import fulltilt as ft
from fulltilt.engine.gpu.recorder import CudaRecorder
from fulltilt.engine.sharding.device_norm import normalise_on_device
from fulltilt.errors import WorkerError
from fulltilt.training.batches.data import as_data
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.batches.order import walk
from fulltilt.training.runtime import reseed, seeded
from fulltilt.training.step.last_good import LastGoodWeights
from fulltilt.training.workers import local, placement


def network():
    torch.manual_seed(0)
    features = [nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*features, nn.Dropout(0.2), nn.Linear(288, 3))


def stripes(count=203):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(count, 1, 8, 8, generator=generator), torch.arange(count) % 3
    x[torch.arange(count), 0, 2 * y] += 3
    return x, y


def fit(model, data=None, **settings):
    optimizer = partial(torch.optim.SGD, lr=0.02, momentum=0.9)
    return ft.fit(
        model, data or stripes(), stripes(31), optimizer=optimizer, epochs=3, batch_size=17, seed=0, **settings
    )


def update_of(model):
    return (parameters_to_vector(model.parameters()).cpu() - parameters_to_vector(network().parameters())).detach()


@pytest.fixture(params=["float32", "bfloat16", "float16"])
def precision(request, cuda):
    if request.param == "bfloat16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    return request.param


@pytest.fixture
def two_workers(cuda, monkeypatch):
    """They share a lone GPU, which NCCL allows to workers that it takes for different hosts."""
    torch.ones(1, device=cuda).item()  # workers have to start after CUDA has been used
    if torch.cuda.device_count() == 1:
        popen = subprocess.Popen

        def as_another_host(command, **options):
            return popen(command, **options | {"env": options["env"] | {"NCCL_HOSTID": "another"}})

        monkeypatch.setenv("NCCL_NET", "Socket")
        monkeypatch.setattr(placement, "_devices", lambda first, ranks: (cuda,) * ranks.local_size)
        monkeypatch.setattr(local, "subprocess", types.SimpleNamespace(Popen=as_another_host, PIPE=subprocess.PIPE))
    return 2


@pytest.fixture(params=[1, 2])
def workers(request, cuda):
    return 1 if request.param == 1 else request.getfixturevalue("two_workers")


def test_a_replayed_step_never_waits_for_the_gpu(cuda, notices):
    model, (x, y) = network().to(cuda), (part.to(cuda) for part in stripes(16))
    step = ft.TrainStep(model, F.cross_entropy, torch.optim.Adam(model.parameters()))
    for _ in range(8):
        step(x, y)
    recorder = CudaRecorder(cuda)
    with recorder.noting_waits() as in_step:
        loss = step(x, y)
    with recorder.noting_waits() as in_reading:
        loss.item()
    assert (in_step, len(in_reading), notices()) == ([], 1, [])


@pytest.mark.own_process
def test_cuda_still_works_and_frees_its_memory_after_a_capture_has_failed(cuda):
    torch.rand(1, device=cuda)
    with pytest.raises(RuntimeError):
        CudaRecorder(cuda).record(lambda: torch.rand(1, device=cuda).item())
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(1, device=cuda).item() < 1
    side = torch.cuda.Stream()
    for _ in range(50):  # as batches are prefetched
        with torch.cuda.stream(side):
            batch = torch.zeros(1 << 22).pin_memory().to(cuda, non_blocking=True)
        batch.record_stream(torch.cuda.current_stream())
        torch.cuda.synchronize()
    assert torch.cuda.memory_reserved() < 10 * batch.nbytes


@pytest.mark.own_process
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_an_output_that_the_user_holds_does_not_spoil_the_capture(device, cuda, replays, notices):
    model, (x, y) = network().to(cuda), (part.to(cuda) for part in stripes(16))
    held, step = model(x), ft.TrainStep(model, F.cross_entropy, torch.optim.Adam(model.parameters()))
    for _ in range(8):
        step(x, y)
    assert (replays, notices(), held.requires_grad) == ([5, 2], [], True)


@pytest.mark.own_process
def test_a_graph_writes_to_no_memory_that_another_graphs_end_has_freed(cuda):
    recorder, (a, b) = CudaRecorder(cuda), torch.randn(2, 32, 1 << 17, device=cuda)
    wanted = a @ b.T  # so deep that cuBLAS splits it, and adds the parts up in its workspace
    (replay, product), other = (recorder.record(lambda: a @ b.T) for _ in range(2))
    del other
    torch._C._cuda_clearCublasWorkspaces()  # as ending a graph does, from torch 2.13 on
    torch.cuda.empty_cache()
    bystanders = [torch.ones(1 << 23, device=cuda) for _ in range(4)]
    replay()
    torch.testing.assert_close(product, wanted)
    assert all(each.eq(1).all() for each in bystanders)


def test_reseeding_repeats_the_draws_and_leaves_a_recurrent_layers_dropout_state_alone(cuda):
    layer, x, draws = nn.LSTM(8, 8, 2, dropout=0.5).to(cuda), torch.ones(4, 2, 8, device=cuda), []
    with seeded(0, cuda):
        layer(x)
        with CudaRecorder(cuda).noting_waits() as waits:
            for seed in (1, 2, 1):
                reseed(seed, cuda)
                draws.append(torch.rand(4, device=cuda))
                layer(x)
    assert (waits, torch.equal(draws[0], draws[1]), torch.equal(draws[0], draws[2])) == ([], False, True)


class Echo:
    """Peers that hold the same samples again."""

    def all_reduce_tensor(self, values):
        return 2 * values

    def all_gather_rows(self, row, takes_part):
        return torch.stack([row, row])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "is_channels_last"), [((7, 5), 0), ((3, 1, 9), 0), ((9, 6, 91, 93), 0), ((9, 6, 91, 93), 1)]
)
@pytest.mark.parametrize("layer", ["usual", "in the input's type", "bare"])
def test_shared_batch_norm_against_float64(cuda, dtype, shape, is_channels_last, layer):
    torch.manual_seed(0)
    layout, channels = torch.channels_last if is_channels_last else torch.contiguous_format, shape[1]
    x, upstream = (torch.randn(shape, device=cuda).add(1).to(dtype, memory_format=layout) for _ in range(2))
    vectors = torch.rand(4, channels, device=cuda).to(torch.float32 if layer == "usual" else dtype)

    def run(x, vectors, normalise):
        weight, bias, mean, variance = [None] * 4 if layer == "bare" else [each.clone() for each in vectors]
        inputs = [each.requires_grad_() for each in (x.clone(), weight, bias) if each is not None]
        output = normalise(inputs[0], weight, bias, mean, variance)
        gradients = torch.autograd.grad(output, inputs, upstream.to(output))
        return [each.double() for each in (output, *gradients, mean, variance) if each is not None]

    def twice(x, weight, bias, mean, variance):
        """Each half's share of the weight's gradient is half of it."""
        weight, bias = (each if each is None else (each + each.detach()) / 2 for each in (weight, bias))
        first, second = F.batch_norm(torch.cat([x, x.detach()]), mean, variance, weight, bias, True).chunk(2)
        return first + second - second.detach()

    ours = run(
        x, vectors, lambda x, weight, bias, *running: normalise_on_device(x, weight, bias, running, 0.1, 1e-5, Echo())
    )
    for found, wanted in zip(ours, run(x.double(), vectors.double(), twice), strict=True):
        assert (found - wanted).norm() <= max(1e-4, 2 * torch.finfo(dtype).eps) * wanted.norm()


def test_a_model_may_move_after_its_step_was_made(cuda):
    model, (x, y) = network(), (part.to(cuda) for part in stripes(16))
    step = ft.TrainStep(model, F.cross_entropy, torch.optim.Adam(model.parameters(), 0.01))
    model.to(cuda)
    first, *_, last = (step(x, y) for _ in range(12))
    assert last < first / 2


@pytest.mark.parametrize("is_resident", [True, False])
def test_batches_arrive_whole_whatever_was_prefetched(cuda, is_resident):
    x, y = stripes()
    data = (x, y) if is_resident else Subset(TensorDataset(x, y), range(len(x)))
    feeder = Feeder(as_data(data, "val", batch_size=20, seed=0, has_own_loss=False), cuda, torch.float32)
    positions, batches = list(walk(feeder.data.order.start(1)))[:10], []
    for number, position in enumerate(positions):
        feeder.prefetch(positions[number - number % 2], lambda _: [range(20)])
        batch = feeder.place(*feeder.load(position, lambda _: [range(20)]))
        batches.append((batch.inputs, batch.targets))
    torch.testing.assert_close([torch.cat(parts).cpu() for parts in zip(*batches, strict=True)], [x[:200], y[:200]])


def test_the_last_good_weights_come_back(cuda):
    model = network().to(cuda)
    last_good = LastGoodWeights(model)
    assert (last_good.model_is_finite(), last_good.is_due(0)) == (True, True)
    last_good.remember(100)
    model[1].running_var[2] = torch.nan
    assert (last_good.model_is_finite(), last_good.is_due(101)) == (False, False)
    last_good.restore()
    assert last_good.model_is_finite()


PRECISIONS_AND_WORKERS = pytest.mark.parametrize(
    ("precision", "workers"), [("float32", 1), ("bfloat16", 1), ("float16", 1), ("float16", 2)], indirect=True
)


@PRECISIONS_AND_WORKERS
def test_fit_learns(precision, workers, notices):
    history = fit(network(), device="cuda", precision=precision, workers=workers)
    assert history.epochs[-1].val_accuracy > 0.95
    assert notices() == []


def test_fit_gives_the_update_that_it_gives_on_the_cpu(workers):
    models = [network(), network()]
    for model, settings in zip(models, [{"device": "cpu"}, {"device": "cuda", "workers": workers}], strict=True):
        model[4].p = 0.0  # the devices draw different masks
        fit(model, **settings)
    on_cpu, on_gpu = map(update_of, models)
    assert (on_gpu - on_cpu).norm() < 1e-3 * on_cpu.norm()


class Interrupts(TensorDataset):
    """Presses Ctrl-C for this process after so many reads, unless `marker` exists."""

    def __init__(self, marker, reads):
        super().__init__(*stripes())
        self.marker, self.reads_left, self.process = marker, reads, os.getpid()

    def __getitem__(self, index):
        self.reads_left -= 1
        if self.reads_left < 0 and not self.marker.exists():
            self.marker.touch()
            os.kill(self.process, signal.SIGINT)
        return super().__getitem__(index)


@PRECISIONS_AND_WORKERS
def test_a_resumed_run_ends_as_an_unbroken_one(precision, workers, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    settings = {"device": "cuda", "precision": precision, "workers": workers}
    data, unbroken, resumed = Interrupts(tmp_path / "stopped", 300 // workers), network(), network()
    with pytest.raises(KeyboardInterrupt):
        fit(network(), copy.copy(data), out=tmp_path / "run", **settings)
    fit(resumed, data, out=tmp_path / "run", resume=True, **settings)
    fit(unbroken, data, **settings)
    assert (update_of(resumed) - update_of(unbroken)).norm() < 1e-3 * update_of(unbroken).norm()


class Fails(ft.Callback):
    """The second worker dies, or its GPU stops answering while its host goes on."""

    def __init__(self, how):
        self.how = how

    def on_epoch_end(self, training):
        if training.rank and self.how == "dies":
            os._exit(3)
        if training.rank:
            torch.cuda._sleep(300 * 10**9)  # in clock cycles, so for minutes


@pytest.mark.own_process
@pytest.mark.parametrize(("how", "message"), [("dies", "exited with status 3"), ("hangs", "stuck")])
def test_a_worker_that_fails_ends_the_run_with_good_weights(two_workers, monkeypatch, how, message):
    monkeypatch.setenv("FULLTILT_TIMEOUT", "5")
    with pytest.raises(WorkerError, match=message):
        fit(model := network(), device="cuda", workers=two_workers, callbacks=[Fails(how)])
    assert 0 < update_of(model).norm() < 10
