"""Two hosts, as network namespaces with addresses and folders of their own, under torchrun."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
import safetensors.torch
from hosts import MODEL, kill_all_of, two_hosts
from torch.testing import assert_close

FLAGS = ["--model", "net.py:build", "--steps", 600, "--batch-size", 25, "--device", "cpu"]
REJOINING = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # or torchrun itself hangs when a host returns


@pytest.fixture
def hosts():
    with two_hosts() as names:
        yield names


def test_a_killed_host_returns_with_an_empty_disk_and_the_job_finishes(hosts, stripes, tmp_path, cli):
    folders = [tmp_path / f"host-{host}" for host in range(2)]
    for folder in [*folders, tmp_path]:
        shutil.copytree(stripes, folder / "data")
        (folder / "net.py").write_text(MODEL)

    def start(host):
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=5", f"--local-addr=10.77.0.{host + 1}"]
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.1:29400", f"--rdzv-conf=is_host={int(not host)}"]
        train = ["-m", "fulltilt", "train", "data", *FLAGS, "--out", "run", "--resume", "--checkpoint-every", 50]
        command = ["ip", "netns", "exec", hosts[host], sys.executable, *torchrun, *meeting, *train, "--threads", 1]
        with (folders[host] / "log").open("a") as log:
            return subprocess.Popen(
                list(map(str, command)), cwd=folders[host], env=os.environ | REJOINING, stdout=log, stderr=log
            )

    def logs():
        return "\n".join((folder / "log").read_text()[-5000:] for folder in folders)

    agents = [start(0), start(1)]
    try:
        deadline = time.monotonic() + 200
        while not list(folders[1].glob("run/checkpoints/*.safetensors")):
            assert time.monotonic() < deadline, logs()
            assert [agent.poll() for agent in agents] == [None, None], logs()
            time.sleep(0.01)
        kill_all_of(agents[1])
        shutil.rmtree(folders[1] / "run")
        agents[1] = start(1)
        assert [agent.wait(300) for agent in agents] == [0, 0], logs()
    finally:
        for agent in agents:
            kill_all_of(agent)

    assert cli("train", "data", *FLAGS, "--out", "run").status == 0
    for folder in folders:
        assert "Resuming after step" in (folder / "log").read_text()
        assert json.loads((folder / "run/run.json").read_text())["status"] == "finished"
        assert_close(*(safetensors.torch.load_file(each / "run/weights.safetensors") for each in (folder, tmp_path)))
