"""Several workers on one device: a GPU with real NCCL, or the second device with Gloo in its place."""

import subprocess
import sys

import device_workers
import pytest
import torch
from torch.testing import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("workers on a device")]


@pytest.fixture(
    scope="module", params=[("second", 3), pytest.param(("cuda", 2), marks=pytest.mark.gpu)], ids=["second", "cuda"]
)
def found(request, tmp_path_factory):
    """What one worker found alone, and then what each of several did."""
    folder, (device, workers) = tmp_path_factory.mktemp("workers"), request.param
    if device == "cuda" and not (torch.cuda.is_available() and torch.distributed.is_nccl_available()):
        pytest.skip("PyTorch sees no NVIDIA GPU")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={workers}"]
    for launcher in ([], torchrun):
        command = [sys.executable, *launcher, device_workers.__file__, folder, device]
        done = subprocess.run(command, capture_output=True, timeout=400)
        assert done.returncode == 0, done.stderr.decode()[-6000:]
    return [torch.load(folder / f"{rank}.pt") for rank in ("alone", *range(workers))]


@pytest.mark.parametrize("name", device_workers.NAMES)
def test_several_workers_train_as_one_does(found, name):
    alone, first, *_ = found
    assert_close(first["results"][name], alone["results"][name], rtol=1e-6, atol=1e-8)


def test_convolutions_with_batch_norm_and_dropout_give_the_same_updates(found):
    alone, together = (each["images"] for each in found[:2])
    for key, start in alone["before"].items():
        update = (alone["after"][key] - start).double()
        assert (together["after"][key] - start - update).norm() <= 1e-3 * update.norm(), key


def test_all_workers_end_with_the_same_bits(found):
    _, first, *others = found
    for other in others:
        assert_close(*([each[part] for part in ("results", "loose")] for each in (other, first)), rtol=0, atol=0)


def test_all_workers_launch_the_same_collectives_in_one_order(found):
    _, first, *others = (each["launches"] for each in found)
    assert len(first) > 500
    assert others == [first] * len(others)


def test_a_step_that_repeats_the_last_ones_takes_no_message_for_a_layer(found):
    for each in found[1:]:
        for counts in each["messages"]:
            assert set(counts) <= {1, 2}  # a step that reads the losses also asks whether NCCL has failed


def test_workers_wait_for_the_device_no_more_often_than_one_alone(found):
    alone, *others = (each["waiting steps"] for each in found)
    assert [step for step in alone if step > 50] == [52, 57, 60]
    assert others == [alone] * len(others)
