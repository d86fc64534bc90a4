import gpu as benchmark
import pytest
import torch
from networks import NETWORKS, Network

from fulltilt.engine.gpu import gradients


@pytest.mark.parametrize("name", ["deep-mnist", "speech-m5", "tiny-mlp"])
def test_the_benchmarks_networks_are_replayed_and_pass_its_check(device, replays, notices, monkeypatch, name):
    monkeypatch.setattr(benchmark, "WARM_UP_STEPS", 7)
    build, shape = NETWORKS[name]
    benchmark.check(Network(build, (4, *shape[1:])), "float32", device)
    assert (replays, notices()) == ([5, 2], [])


def test_the_check_notices_a_stale_batch(device, monkeypatch):
    replay = gradients._replay
    monkeypatch.setattr(gradients, "_replay", lambda graph, x, y: replay(graph, torch.clone(graph.x), y))
    with pytest.raises(RuntimeError, match="update is off"):
        benchmark.check(NETWORKS["tiny-mlp"], "float32", device)
