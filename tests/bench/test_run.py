"""The real measurements, on tiny sizes. No test looks at how large a rate is."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fulltilt.bench import arrays, peers, sweep, timing, training, workloads
from fulltilt.bench.report import Rate, Setting, SweepPoint, read_report
from fulltilt.bench.tables import report_text
from fulltilt.bench.workloads import Stage, Workload
from fulltilt.compute.devices import devices
from fulltilt.engine.step import SplitStep
from fulltilt.hardware.cores import available_cores

TINY = Workload((8, 3, 8, 8), (Stage(16, 3, pool=2), Stage(16, 3)))


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 3)
    monkeypatch.setattr(timing, "SECONDS_PER_TURN", 0.01)
    monkeypatch.setattr(arrays, "STREAMED_BYTES", 1 << 20)
    monkeypatch.setattr(arrays, "_LARGEST_SIDE", 256)
    for name in list(workloads.WORKLOADS):
        monkeypatch.delitem(workloads.WORKLOADS, name)
    monkeypatch.setitem(workloads.WORKLOADS, "image", TINY)


def test_a_run_gives_json_a_table_and_a_chart(quick, cli):
    done = cli("bench", "--json", "--device", "cpu")
    assert done.status == 0, done.err
    stored = json.loads(done.out)
    assert (stored["format"], list(stored["devices"]), stored["versions"]["torch"]) == (1, ["cpu"], torch.__version__)
    assert list(stored["devices"]["cpu"]["rates"]) == [
        *("matmul float32", "matmul float64", "memory", "training image: fulltilt", "training image: tuned PyTorch")
    ]
    assert [Setting(**point["setting"]) for point in stored["sweep"]] == [*sweep.settings_for(available_cores(), 0)]
    assert stored["sweep"][0]["speed_up"] == 1
    assert Image.open("fulltilt-bench.png").width > 500

    Path("report.json").write_text(done.out)
    table = report_text(read_report(Path("report.json")))
    assert all(words in table for words in ["GFLOP/s", "as fast", "CPU use", "Recommended: fulltilt train --device"])


def test_an_opencl_device_gets_transfers_and_says_that_it_does_not_train(quick, cli, monkeypatch):
    if "opencl:0" not in [device.id for device in devices()]:
        pytest.skip("there is no OpenCL device")

    def missing(*_):
        raise arrays.InputError("Install CLBlast.")

    monkeypatch.setattr(arrays, "_product", missing)  # tests/compute covers it, and compiling it takes long
    done = cli("bench", "--device", "opencl")
    assert done.status == 0, done.err
    assert all(words in done.out for words in ["transfer to host", "training: skipped", "skipped. Install CLBlast."])


def test_a_wrong_result_is_reported_and_not_timed(quick, cli, monkeypatch):
    monkeypatch.setattr(SplitStep, "update", lambda self: True)
    monkeypatch.setattr(arrays.TorchArrays, "download", lambda self, array: array.numpy() * 1.001)
    done = cli("bench", "--json", "--device", "cpu")
    cpu = json.loads(done.out)["devices"]["cpu"]
    assert (done.status, list(cpu["rates"])) == (1, ["training image: tuned PyTorch"])
    assert "The loss went to" in cpu["failed"]["training image: fulltilt"]
    assert "is off by 1.0e-03" in cpu["failed"]["matmul float32"]


def test_a_wrong_gradient_is_caught_although_adam_would_hide_it():
    right = training.reference(TINY)
    with pytest.raises(timing.WrongResultError, match="gradient is off"):
        training.check(TINY, workloads.Evidence(right.first_gradient * 1.1, right.losses))


@pytest.mark.parametrize("module", peers.PEERS)
def test_a_peer_trains_the_same_network(module):
    if module not in peers.installed_peers():
        pytest.skip(f"{module} is not installed")
    evidence, rate, _ = peers.run_peer(module, "cpu", "speech")
    training.check(workloads.WORKLOADS["speech"], evidence)
    assert rate.low <= rate.value <= rate.high


def test_the_range_leaves_out_the_extreme_rounds():
    assert timing.rate_of(np.array([5, 1, 4, 90, 6]).tolist(), "x") == Rate(5, 4, 6, "x")


@pytest.mark.parametrize(("rates", "best"), [([100, 190, 196], 1), ([100, 190, 260], 2), ([100, 102, 60], 0)])
def test_the_simplest_of_the_fastest_settings_is_recommended(rates, best):
    settings = list(sweep.settings_for(2, 0))
    points = [SweepPoint(each, Rate(n, n - 1, n + 1, "x"), 1, 1) for each, n in zip(settings, rates, strict=True)]
    assert sweep.recommend(points) == settings[best]


def test_a_large_machine_gets_few_settings_and_none_beyond_its_cores():
    settings = list(sweep.settings_for(96, 8))
    assert (len(settings), settings[0], settings[-1]) == (8, Setting("cpu", 1, 1), Setting("cuda", 8, 12))
    assert max(each.workers * each.threads for each in settings) == 96


def test_a_device_that_is_not_there_is_named(cli):
    cli("bench", "--device", "cuda:99").assert_refused("no device 'cuda:99'", "cpu")
