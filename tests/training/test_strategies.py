import random
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from loops import planned_batches
from sequences import Streamed
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fulltilt as ft
from fulltilt.errors import DivergedError, InputError
from fulltilt.training.batches.data import as_data
from fulltilt.training.batches.feeding import Feeder
from fulltilt.training.batches.plan import Plan
from fulltilt.training.job import Job
from fulltilt.training.replica import Replica
from fulltilt.training.strategies.local_sgd import LocalSgd
from fulltilt.training.strategies.parameter_server import Buffer, Server

pytestmark = pytest.mark.usefixtures("no_process_is_left")


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05, momentum=0.5)


def test_local_sgd_averages_weights_and_buffers_by_the_samples_seen(network, points):
    model, steps = network(nn.BatchNorm1d(16)), LocalSgd.steps_per_round
    ft.fit(
        model, points, optimizer=sgd, steps=steps, batch_size=5, workers=2, strategy="local-sgd", device="cpu", seed=0
    )

    states = []
    for share in (slice(3), slice(3, 5)):
        step = ft.TrainStep(own := network(nn.BatchNorm1d(16)), F.cross_entropy, sgd(own.parameters()))
        for batch in planned_batches(60, 5, steps=steps):
            step(points[0][batch[share]], points[1][batch[share]])
        states.append(own.state_dict())
    expected = {name: 0.6 * value + 0.4 * states[1][name] for name, value in states[0].items()}
    assert_close(model.state_dict(), expected, check_dtype=False, rtol=1e-4, atol=1e-5)


class Drift(nn.Module):
    """Its gradient is -1 whatever the weights, so plain SGD counts the updates."""

    def __init__(self, log):
        super().__init__()
        self.count, self.log = nn.Parameter(torch.zeros(())), log

    @torch.compiler.disable
    def forward(self, x):
        if torch.is_grad_enabled():
            with self.log.open("a") as file:
                file.write(" ".join(map(str, x.tolist())) + "\n")
            time.sleep(random.SystemRandom().uniform(0, 0.004))
        return -self.count.expand(len(x))


@pytest.mark.parametrize("strategy", ["hogwild", "parameter-server"])
def test_each_batch_is_trained_on_once_by_whoever_is_free(tmp_path, strategy):
    model, numbers = Drift(tmp_path / "log"), torch.arange(202)
    parameter, address = model.count, model.count.data_ptr()
    options = {"loss": lambda output, _: output.mean(), "optimizer": lambda p: torch.optim.SGD(p, 1), "batch_size": 4}
    ft.fit(model, (numbers, numbers), epochs=2, workers=3, strategy=strategy, device="cpu", **options)
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == sorted(2 * numbers.tolist())
    assert 102 - (strategy == "hogwild") <= model.count.item() <= 102  # without a lock, an update may be lost
    assert model.count is parameter
    assert parameter.data_ptr() == address


@pytest.mark.parametrize("strategy", ["hogwild", "parameter-server"])
def test_an_asynchronous_run_learns_and_resumes(network, points, tmp_path, strategy):
    def train(**options):
        model = network(nn.BatchNorm1d(16))
        settings = {"epochs": 20, "batch_size": 10, "checkpoint_every": 60, "out": tmp_path, "device": "cpu", "seed": 0}
        return ft.fit(model, points, points, optimizer=sgd, strategy=strategy, workers=2, **settings, **options)

    first = train()
    (tmp_path / "checkpoints/step-000000120.safetensors").unlink()
    second = train(resume=True)
    assert second.losses[:60] == first.losses[:60]
    assert min(first.epochs[-1].val_accuracy, second.epochs[-1].val_accuracy) > 0.9


def test_divergence_stops_all_workers_with_good_weights(network, points):
    points[0][7, 0] = float("inf")
    model = network(nn.BatchNorm1d(16))
    with pytest.raises(DivergedError, match="NaN"):
        ft.fit(model, points, batch_size=10, workers=2, strategy="hogwild", device="cpu")
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


def test_the_server_holds_fast_workers_back_for_a_slow_one(tmp_path):
    numbers = torch.arange(8)
    data = as_data((numbers, numbers), "train", batch_size=8, seed=0, has_own_loss=False)
    plan = Plan(data.order, None, 100, 0)
    job = Job(model=Drift(tmp_path), train=data, plan=plan, loss=F.l1_loss, optimizer=torch.optim.SGD)
    replica = Replica(job, Feeder(data, torch.device("cpu"), torch.float32))
    server, staleness = Server(replica, most_staleness=4), []
    server.open(range(1, 101))

    def work(seconds):
        buffer = Buffer(replica.trainable())
        while step := server.check_out(buffer):
            version = len(staleness)
            time.sleep(seconds)
            with server._changed:
                server.apply(step, buffer)
                staleness.append(len(staleness) - version)

    threads = [threading.Thread(target=work, args=[seconds]) for seconds in (0.02, 0, 0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(staleness), max(staleness)) == (100, 4)


class Halve(ft.Callback):
    def on_epoch_end(self, training):
        with torch.no_grad():
            training.model.count /= 2
        if training.epoch == 2 and training.rank == 1:
            training.stop("worker 1 has had enough")


@pytest.mark.parametrize("strategy", ["local-sgd", "hogwild", "parameter-server"])
@pytest.mark.parametrize("is_stream", [False, True], ids=["loader", "stream"])
def test_schedules_clipping_metrics_and_callbacks_work_with_each(tmp_path, strategy, is_stream):
    model, samples = Drift(tmp_path / "log"), [(torch.tensor(1.0), 0)] * 20
    history = ft.fit(
        model,
        Streamed(samples) if is_stream else DataLoader(samples, 4, num_workers=1),
        samples,
        loss=lambda output, _: output.mean(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, 1),
        scheduler=lambda optimizer, steps: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: done + 1),
        clip_norm=0.5,
        batch_size=4,
        micro_batch_size=1,
        metrics={"count": lambda outputs, _: -outputs.sum()},
        callbacks=[Halve()],
        epochs=5,
        workers=2,
        strategy=strategy,
        device="cpu",
    )
    first = 0.5 * sum(range(1, 6))
    second = first / 2 + 0.5 * sum(range(6, 11))
    assert [epoch.metrics["val_count"] / 20 for epoch in history.epochs] == pytest.approx([first, second], rel=1e-5)
    assert model.count.item() == pytest.approx(second / 2, rel=1e-5)


def test_a_strategy_with_memory_of_its_own_refuses_to_freeze_layers(network, points):
    class Freeze(ft.Callback):
        def on_epoch_end(self, training):
            training.model[0].requires_grad_(False)

    with pytest.raises(InputError, match="cannot freeze or unfreeze"):
        ft.fit(network(), points, epochs=2, callbacks=[Freeze()], workers=2, strategy="hogwild", device="cpu")
