"""The worker count changes nothing but the speed. One torchrun job of real processes runs all the scenarios."""

import json
import subprocess
import sys
from functools import cache

import pytest
import scenarios
import torch
from torch.testing import assert_close

from fulltilt.training.batches.plan import divide

INEXACT = {"on the kernels", "short of memory with batch norm"}

run_alone = cache(scenarios.run)

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:Sparse invariant checks")


@pytest.fixture(scope="module", params=[2, 3])
def folder(request, tmp_path_factory):
    folder, workers = tmp_path_factory.mktemp("sync"), request.param
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, f"--nproc-per-node={workers}", scenarios.__file__, folder], capture_output=True, timeout=600
    )
    assert done.returncode == 0, done.stderr.decode()[-6000:]
    return folder


@pytest.fixture(scope="module")
def results(folder):
    """For each worker, the result of each scenario."""
    return [torch.load(file) for file in sorted(folder.glob("*.pt"))]


@pytest.mark.parametrize("name", scenarios.REFUSED)
def test_what_they_would_train_differently_is_refused(folder, name):
    assert scenarios.REFUSED[name][1] in json.loads((folder / "0.json").read_text())[name]
    assert scenarios.error_of(name) == "no error"


@pytest.mark.parametrize("name", sorted(scenarios.SCENARIOS.keys() - INEXACT))
def test_several_workers_train_as_one_does(results, name):
    alone = run_alone(name)
    assert_close(results[0][name], alone, rtol=1e-9, atol=1e-12)
    assert any(not torch.equal(alone["before"][key], value) for key, value in alone["after"].items())


def test_batch_norm_and_dropout_on_the_kernels_give_the_same_updates(results):
    alone, together = run_alone("on the kernels"), results[0]["on the kernels"]
    for key, start in alone["before"].items():
        update = (alone["after"][key] - start).double()
        assert (together["after"][key] - start - update).norm() <= 1e-3 * update.norm(), key


def test_all_workers_end_with_the_same_bits(results):
    for other in results[1:]:
        assert_close(other, results[0], rtol=0, atol=0)


def test_a_layer_that_is_never_called_does_not_even_decay(results):
    result = results[0]["unused layers"]
    assert torch.equal(result["after"]["never.weight"], result["before"]["never.weight"])
    assert not torch.equal(result["after"]["rare.weight"], result["before"]["rare.weight"])


def test_an_attempt_that_ran_out_of_memory_leaves_no_trace_in_the_statistics(results):
    after = results[0]["short of memory with batch norm"]["after"]
    assert after["first.num_batches_tracked"] == after["rest.1.num_batches_tracked"] == 6 * 2


def test_pieces_give_the_weights_of_the_whole_batch(monkeypatch, caplog):
    in_pieces = scenarios.run("short of memory")
    assert "Going on with 8 at a time, and the same batch of 32" in caplog.text
    monkeypatch.setenv("RANK", "0")  # the worker that has enough
    assert_close(in_pieces, scenarios.run("short of memory"), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    ("batch", "workers", "sizes"), [(64, 3, [22, 21, 21]), (50, 8, [7, 7, 6, 6, 6, 6, 6, 6]), (2, 3, [1, 1])]
)
def test_shares_differ_by_one_at_most(batch, workers, sizes):
    shares = divide(range(batch), workers, 1)
    assert list(map(len, shares)) == sizes
    assert [row for share in shares for row in share] == list(range(batch))
