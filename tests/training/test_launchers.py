"""What is made of torchrun's and srun's variables. tests/cli/test_slurm.py has the real Slurm."""

import json
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import fulltilt as ft
from fulltilt.errors import InputError
from fulltilt.launchers import first_node, launched, tasks_by_node
from fulltilt.training.workers import joining, placement

TASK = {"JOB_ID": 7, "STEP_ID": 0, "STEP_NUM_TASKS": 7, "PROCID": 5, "LOCALID": 1, "NODEID": 2, "CPUS_ON_NODE": 12}
TASK |= {"STEP_TASKS_PER_NODE": "2(x2),3", "STEP_NODELIST": "gpu[08-09,11]"}


@pytest.fixture
def slurm(monkeypatch):
    return lambda **values: [monkeypatch.setenv(f"SLURM_{name}", str(value)) for name, value in values.items()]


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a-1,b", "a-1"), ("n[007-9,12],m3", "n007"), ("r[1-2]n[03,05].ib", "r1n03.ib"), ("x,n[1-2]", "x")],
)
def test_the_first_node(nodes, first):
    assert first_node(nodes) == first


def test_tasks_by_node():
    assert tasks_by_node("2(x3),1,10(x2)") == [2, 2, 2, 1, 10, 10]


def test_a_task_is_a_worker_with_its_own_cpus_and_its_one_gpu(slurm, monkeypatch):
    slurm(**TASK)
    monkeypatch.setattr(placement, "available_cores", lambda: 4)  # it is bound to them
    monkeypatch.setattr(placement, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    found = placement.place("auto", None, None)
    assert (found.ranks, found.threads, str(found.device)) == (placement.Ranks(5, 7, 1, 3), 4, "cuda:0")
    assert found.launch.first_host == "gpu08"
    assert placement.place("auto", 1, None).launch is None


@pytest.mark.parametrize("values", [{"NTASKS": 8, "PROCID": 0}, TASK | {"PTY_PORT": 1}, TASK | {"STEP_NUM_TASKS": 1}])
def test_a_batch_script_a_shell_and_a_lone_task_are_no_workers(slurm, values):
    slurm(**values)
    assert launched() is None


def test_missing_variables_are_named(slurm):
    slurm(STEP_NUM_TASKS=2)
    with pytest.raises(InputError, match="SLURM_PROCID"):
        launched()


def test_a_port_in_use_is_named(slurm, monkeypatch, network, points):
    slurm(**TASK | {"PROCID": 0, "LOCALID": 0, "NODEID": 0, "STEP_NUM_TASKS": 2})
    with socket.create_server(("127.0.0.1", 0)) as other:
        monkeypatch.setenv("MASTER_PORT", str(other.getsockname()[1]))
        with pytest.raises(InputError, match="Set MASTER_PORT"):
            ft.fit(network(), points, device="cpu")


def test_two_workers_on_one_gpu_are_refused(slurm):
    slurm(**TASK)
    store, ranks = dist.HashStore(), placement.Ranks(1, 2, 0, 2)
    store.set("place/0", json.dumps([2, "first"]))
    assert joining._counted_by_host(store, ranks, launched(), "second").local_rank == 1
    with pytest.raises(InputError, match="0 and 1 were given the same"):
        joining._counted_by_host(store, ranks, launched(), "first")


def test_fit_goes_on_in_a_requeued_job(slurm, network, points, tmp_path):
    first = ft.fit(network(), points, steps=3, out=tmp_path / "run", device="cpu")
    slurm(JOB_ID=7, RESTART_COUNT=1)
    assert ft.fit(network(), points, steps=5, out=tmp_path / "run", device="cpu").losses[:3] == first.losses


@pytest.mark.slow
def test_with_virtual_local_ranks_a_host_still_has_one_leader(tmp_path):
    script = "import os, torch, fulltilt as ft; x = torch.ones(8, 2)\nassert os.environ['LOCAL_RANK'] == '0'\n"
    script += "ft.fit(torch.nn.Linear(2, 2), (x, x / 2), steps=2, device='cpu', out='run' + os.environ['RANK'])"
    (tmp_path / "script.py").write_text(script)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "--virtual-local-rank", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert [each.name for each in tmp_path.glob("run*")] == ["run0"]
