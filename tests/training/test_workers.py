"""Workers that `fit` starts by itself: how they start, and how they fail."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import nbclient
import nbformat
import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fulltilt as ft
from fulltilt.errors import DivergedError, InputError, WorkerError
from fulltilt.training.workers import placement, shipping

pytestmark = pytest.mark.usefixtures("no_process_is_left")


class Acts(list):
    """Samples. The 25th that the chosen process reads makes it act."""

    def __init__(self, points, action, in_caller=False):
        super().__init__(zip(*points, strict=True))
        self.action, self.in_caller, self.caller, self.reads = action, in_caller, os.getpid(), 0

    def __getitem__(self, index):
        if (os.getpid() == self.caller) == self.in_caller:
            self.reads += 1
            if self.reads == 25:
                self.action()
        return super().__getitem__(index)


class SampleError(LookupError):
    pass


def fail():
    raise SampleError("no such picture")


def send(number):
    return lambda: os.kill(os.getpid(), number)


def test_a_script_with_no_main_guard_runs_once_and_gets_the_weights(python, tmp_path):
    script = """
        import torch, fulltilt as ft
        print("top of the script")
        class Net(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x) * SCALE
        SCALE = 3
        data = torch.randn(40, 4), torch.randint(2, (40,))
        models = [Net(4, 2), Net(4, 2)]
        models[1].load_state_dict(models[0].state_dict())
        for workers, model in enumerate(models, 1):
            model.weight.register_hook(lambda gradient: gradient * torch.eye(2, 4))
            model.bias.register_post_accumulate_grad_hook(lambda bias: setattr(bias, "grad", bias.grad / 2))
            ft.fit(model, data, optimizer=lambda p: torch.optim.SGD(p, 0.1), steps=5, workers=workers, device="cpu")
        torch.testing.assert_close(*(model.state_dict() for model in models))
    """
    (tmp_path / "tutorial.py").write_text(textwrap.dedent(script))
    done = python("tutorial.py")
    assert (done.status, done.out) == (0, "top of the script\n"), done.err
    assert "workers: 2" in done.err


def test_a_notebook_trains_classes_from_its_cells_twice(tmp_path):
    cells = [
        "import torch, fulltilt as ft\nif torch.cuda.is_available(): torch.ones(1).cuda()",
        "class Net(torch.nn.Linear):\n    def forward(self, x): return super().forward(x).tanh()",
        "x = torch.randn(64, 4); data = x, x.argmax(1); model = Net(4, 4)",
        "where = {'workers': 2, 'device': 'cuda' if torch.cuda.device_count() > 1 else 'cpu'}",
        "train = lambda: ft.fit(model, data, optimizer=lambda p: torch.optim.SGD(p, 1), steps=9, **where)",
        "first, second = train().losses, train().losses\nassert second[0] < first[-1] < first[0]",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    assert "workers" in json.dumps(notebook.cells[-1].outputs)


def test_three_workers_listen_on_loopback_only_and_share_the_cores(network, points, tmp_path):
    def look():
        own = psutil.Process()
        addresses = [link.laddr.ip for link in own.net_connections() if link.status == psutil.CONN_LISTEN]
        (tmp_path / f"{own.pid}.json").write_text(json.dumps([addresses, torch.get_num_threads()]))

    class Looking(list):
        def __getitem__(self, index):
            vars(self).setdefault("lock", threading.Lock())  # once it is made, this cannot be sent
            look()
            return super().__getitem__(index)

    threads, model, alone = torch.get_num_threads(), network(), network()
    for each in (model, alone):
        nn.utils.parametrizations.weight_norm(each[0])  # plain pickle refuses this
    ft.fit(model, Looking(zip(*points, strict=True)), epochs=2, batch_size=20, seed=0, workers=3, device="cpu")
    seen = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
    assert [set(addresses) for addresses, _ in seen] == [{"127.0.0.1"}] * 3
    assert sum(threads for _, threads in seen) <= max(3, placement.available_cores())
    assert torch.get_num_threads() == threads
    ft.fit(alone, points, epochs=2, batch_size=20, seed=0, device="cpu")
    assert_close(model.state_dict(), alone.state_dict())


@pytest.mark.parametrize(("cores", "workers", "threads"), [(1, 1, 1), (8, 2, 4), (8, 3, 2), (2, 3, 1)])
def test_workers_times_threads_stays_within_the_cores(monkeypatch, caplog, cores, workers, threads):
    monkeypatch.setattr(placement, "available_cores", lambda: cores)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 192)
    found = placement.place("cpu", workers, None)
    assert found.describe().endswith(f": {threads}")
    assert ("More workers than cores" in caplog.text) == (workers > cores)


@pytest.mark.parametrize(
    ("action", "in_caller", "error", "words"),
    [
        (fail, False, SampleError, "(?s)no such picture.*raised in worker 1.*in fail"),
        (fail, True, SampleError, "no such picture"),
        (send(signal.SIGKILL), False, WorkerError, "Worker 1 was ended by signal 9"),
        (send(signal.SIGSTOP), False, WorkerError, "Worker 1 is stuck: it has been suspended"),
        (lambda: time.sleep(600), False, WorkerError, "A worker is stuck.*FULLTILT_TIMEOUT"),
        (lambda: time.sleep(600), True, WorkerError, "A worker is stuck"),
    ],
    ids=["raises", "caller raises", "killed", "suspended", "hangs", "caller hangs"],
)
def test_a_failed_worker_ends_the_job_with_the_first_error(
    network, points, tmp_path, monkeypatch, action, in_caller, error, words
):
    if words.startswith("A worker is stuck"):
        monkeypatch.setenv("FULLTILT_TIMEOUT", "3")
    with pytest.raises(error, match=words):
        ft.fit(
            network(), Acts(points, action, in_caller), batch_size=4, steps=99, workers=2, out=tmp_path, device="cpu"
        )
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "failed"


def test_workers_do_not_outlive_a_killed_parent(tmp_path):
    script = "import torch, fulltilt as ft; x = torch.ones(8, 2); print(flush=True)\n"
    script += "ft.fit(torch.nn.Linear(2, 2), (x, x / 2), steps=10**7, workers=2, device='cpu', out='run')"
    (tmp_path / "scratch").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=environment) as parent:
        try:
            while not (tmp_path / "run/metrics.csv").exists():
                assert parent.poll() is None
                time.sleep(0.05)
            (worker,) = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    deadline = time.monotonic() + 60
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not list((tmp_path / "scratch").glob("fulltilt-*"))


def test_sigterm_to_any_worker_saves_and_stops_them_all(network, points, tmp_path):
    with pytest.raises(SystemExit, match="143"):
        ft.fit(
            network(), Acts(points, send(signal.SIGTERM)), batch_size=4, steps=99, workers=2, out=tmp_path, device="cpu"
        )
    done = json.loads((tmp_path / "run.json").read_text())["steps_done"]
    assert 1 < done < 20
    assert (tmp_path / f"checkpoints/step-{done:09}.safetensors").exists()


def test_an_infinite_input_on_one_worker_poisons_nothing(network, points, tmp_path):
    points[0][7, 0] = float("inf")
    model = network(nn.BatchNorm1d(16))
    with pytest.raises(DivergedError, match="NaN"):
        ft.fit(model, points, batch_size=10, workers=2, device="cpu", out=tmp_path, checkpoint_every=1)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


def test_batch_norm_that_only_one_worker_reaches_is_an_error_and_no_hang(points):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head, self.caller = nn.BatchNorm1d(4), nn.Linear(4, 3), os.getpid()

        @torch.compiler.disable
        def forward(self, x):
            return self.head(self.norm(x) if os.getpid() == self.caller else x)

    with pytest.raises(InputError, match="different batch norm layers"):
        ft.fit(Branching(), points, workers=2, device="cpu")


def test_what_cannot_be_sent_is_named_before_anything_starts(network, points, tmp_path):
    data = Acts(points, threading.Lock().acquire)
    data.reads = 99
    with pytest.raises(InputError, match=r"cannot be sent to other workers.*lock"):
        ft.fit(network(), data, workers=2, device="cpu", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_large_arrays_are_mapped_and_not_copied(tmp_path):
    np.arange(400_000, dtype=np.float32).tofile(tmp_path / "cache")
    cache = np.memmap(tmp_path / "cache", np.float32, "r", shape=(800, 500), order="F")
    sent = [torch.randn(600, 500), np.ones((500, 600)).T, cache, cache[100:][::-1]]
    shipping.pack(sent, tmp_path)
    assert (tmp_path / "objects").stat().st_size < 2000
    assert (tmp_path / "arrays").stat().st_size < sent[0].nbytes + sent[1].nbytes + 100
    assert all(map(np.array_equal, shipping.unpack(tmp_path), sent))


def test_the_rows_of_a_tensor_are_sent_with_one_copy_of_it(tmp_path):
    inputs, targets = torch.randn(500, 100), torch.arange(500)
    shipping.pack(sent := list(zip(inputs.T.contiguous().T, targets, strict=True)), tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 2 * inputs.nbytes
    assert_close(shipping.unpack(tmp_path), sent, rtol=0, atol=0)


def test_one_worker_trains_alone_also_under_torchrun(network, points, monkeypatch):
    for name in ("TORCHELASTIC_RUN_ID", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "2")
    for name in ("RANK", "LOCAL_RANK"):
        monkeypatch.setenv(name, "1")
    assert ft.fit(network(), points, workers=1, device="cpu").samples == 60


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"workers": 0}, "workers must be"),
        ({"workers": 2.5}, "workers must be"),
        ({"strategy": "ddp"}, "no strategy 'ddp'.*local-sgd"),
        ({"precision": "int4"}, "no precision"),
        ({"resume": True}, "needs the run's folder"),
        ({"checkpoint_every": 0}, "checkpoint_every"),
    ],
)
def test_a_wrong_setting_is_named(network, points, wrong, words):
    with pytest.raises(InputError, match=words):
        ft.fit(network(), points, **wrong)


def test_a_model_in_ddp_keeps_its_own_exchange_under_torchrun(network, points, tmp_path, monkeypatch):
    ranks = {"TORCHELASTIC_RUN_ID": "job", "RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    for name, value in (ranks | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}).items():
        monkeypatch.setenv(name, value)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert len(ft.fit(nn.parallel.DistributedDataParallel(network()), points, steps=2, device="cpu").losses) == 2
    finally:
        torch.distributed.destroy_process_group()


def test_a_function_with_pytorchs_decorators_can_be_sent(tmp_path):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, upstream):
            return 2 * upstream

    shipping.pack([Twice, torch._C._functions], tmp_path)
    function, module = shipping.unpack(tmp_path)
    assert module is torch._C._functions
    function.apply(x := torch.ones((), requires_grad=True)).backward()
    assert x.grad == 2
