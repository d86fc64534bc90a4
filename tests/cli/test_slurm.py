"""The documented commands under a real Slurm, whose two nodes are network namespaces with names of their own."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import safetensors.torch
from hosts import MODEL, kill_all_of, two_hosts
from torch.testing import assert_close

pytestmark = pytest.mark.slow

MANUAL = Path(__file__).parents[2] / "docs" / "workers.md"
FLAGS = ["--model", "net.py:build", "--batch-size", 25, "--device", "cpu"]
SETTINGS = """
ClusterName=test
SlurmctldHost=node1
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MpiDefault=none
NodeName=node[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def wait_for(condition, explain, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.05)


class Cluster:
    def __init__(self, hosts, folder):
        self._hosts, self._folder = hosts, folder
        self._environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
        self._environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, but the other one needs systemd
        (folder / "hosts").write_text("127.0.0.1 localhost\n10.77.0.1 node1\n10.77.0.2 node2\n")
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(64))

    def start(self, stack):
        files = (f"--{each}-file={self._folder / each}" for each in ("key", "pid", "seed"))
        munge = ["munged", "--foreground", "--force", f"--socket={self._folder / 'munge'}", *files]
        for node, command in [(0, munge), (0, ["slurmctld", "-D"]), (0, ["slurmd", "-D"]), (1, ["slurmd", "-D"])]:
            with (self._folder / "log").open("a") as log:
                daemon = subprocess.Popen(self._on(node, command), env=self._environment, stdout=log, stderr=log)
            stack.callback(kill_all_of, daemon)
            wait_for((self._folder / "munge").exists, self.log, 30)
        wait_for(lambda: self.run("sinfo", "--noheader", "--format=%t %D").stdout == "idle 2\n", self.log, 60)
        stack.callback(wait_for, lambda: not self.run("squeue", "--noheader").stdout, self.log)
        stack.callback(self.run, "scancel", "--partition=all")

    def run(self, *command):
        return subprocess.run(self._on(0, command), env=self._environment, capture_output=True, text=True, timeout=300)

    def state_of(self, job):
        return self.run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}").stdout.strip()

    def log(self):
        return "".join(file.read_text()[-5000:] for file in [self._folder / "log", *Path().glob("slurm-*.out")])

    def _on(self, node, command):
        named = (
            f'hostname node{node + 1} && mount --bind {shlex.quote(str(self._folder))}/hosts /etc/hosts && exec "$@"'
        )
        return [
            "ip",
            "netns",
            "exec",
            self._hosts[node],
            "unshare",
            "--uts",
            "--mount",
            "sh",
            "-c",
            named,
            "-",
            *map(str, command),
        ]


@pytest.fixture(scope="module")
def slurm():
    if not (shutil.which("slurmd") and shutil.which("munged")):
        (pytest.fail if os.environ.get("FULLTILT_TEST_ALL_BACKENDS") else pytest.skip)("Slurm is not installed")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # with a path short enough for sockets
        cluster = Cluster(stack.enter_context(two_hosts()), folder)
        cluster.start(stack)
        yield cluster


@pytest.fixture
def require_one_workers_weights(cli, stripes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(stripes, "data")
    Path("net.py").write_text(MODEL)

    def require(run, steps):
        settings = json.loads(Path(run, "run.json").read_text())
        assert (settings["status"], settings["training"]["workers"]) == ("finished", 2)
        assert cli("train", "data", *FLAGS, "--steps", steps, "--out", "alone").status == 0
        assert_close(*(safetensors.torch.load_file(f"{each}/weights.safetensors") for each in (run, "alone")))

    return require


def test_the_tasks_of_srun_train_as_one_job(slurm, require_one_workers_weights):
    done = slurm.run("srun", "--nodes=1", "--ntasks=2", "fulltilt", "train", "data", *FLAGS, "--steps", 30)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("workers: 2, CPU threads for each: 1") == done.stderr.count("Model:") == 1
    assert list(Path("runs").iterdir()) == [Path("runs/data-1")]
    require_one_workers_weights("runs/data-1", 30)


SCRIPT = """
import os, torch, fulltilt as ft
torch.manual_seed(0)
x, model = torch.randn(40, 4).double(), torch.nn.Linear(4, 4).double()
for _ in range(2):
    ft.fit(model, (x, x.argmax(1)), batch_size=10, device="cpu")
print(os.environ.get("SLURM_PROCID"), *(f"{each:.9f}" for each in model.bias.tolist()))
"""


def test_a_script_that_calls_fit_twice_gives_one_workers_weights_on_both_nodes(slurm, python):
    _, *alone = python("-c", SCRIPT).out.split()
    done = slurm.run("srun", "--nodes=2", "--ntasks=2", "python", "-c", SCRIPT)
    assert sorted(map(str.split, done.stdout.splitlines())) == [["0", *alone], ["1", *alone]], done.stderr
    assert done.stderr.count("workers: 2 (1 on this host)") == 2


def test_the_manuals_script_saves_when_it_is_requeued_and_then_goes_on(slurm, require_one_workers_weights):
    Path("train.sh").write_text(re.search(r"```sh\n(#!/bin/bash.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    flags = [*FLAGS, "--steps", 1500, "--checkpoint-every", 10**6, "--threads", 1]
    job = slurm.run("sbatch", "--parsable", "--nodes=2", "--ntasks=2", "train.sh", "data", *flags).stdout.strip()
    wait_for(Path("runs/data-1/metrics.csv").exists, slurm.log)
    slurm.run("scancel", "--batch", "--signal=USR1", job)  # as before the time limit
    wait_for(lambda: slurm.state_of(job) == "PENDING", slurm.log)
    stopped = json.loads(Path("runs/data-1/run.json").read_text())
    assert stopped["status"] == "interrupted", slurm.log()
    Path("runs/data-2").mkdir()  # another job's
    slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now")
    wait_for(lambda: slurm.state_of(job) in ("COMPLETED", "FAILED"), slurm.log)
    assert slurm.state_of(job) == "COMPLETED", slurm.log()
    assert f"Resuming after step {stopped['steps_done']:,}" in slurm.log()
    require_one_workers_weights("runs/data-1", 1500)
