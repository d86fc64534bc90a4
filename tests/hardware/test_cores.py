import json
import os
import subprocess
import sys

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fulltilt.hardware import cores
from fulltilt.hardware.cgroup import cpu_quota

V1, V2 = ("4:cpu,cpuacct:", "cgroup"), ("0::", "cgroup2")


def fake_proc(folder, version, files, group="/", mount_root="/"):
    """A /proc/self whose process is in `group`, with the hierarchy mounted at a path that has a space in it."""
    prefix, file_system = version
    mount = folder / "c group"
    for name, content in files.items():
        (mount / name).parent.mkdir(parents=True, exist_ok=True)
        (mount / name).write_text(content, encoding="utf-8")
    escaped = str(mount).replace(" ", r"\040")
    (folder / "cgroup").write_text(f"7:memory:/elsewhere\n{prefix}{group}\n")
    (folder / "mountinfo").write_text(f"30 20 0:26 {mount_root} {escaped} rw shared:4 - {file_system} cgroup rw\n")
    return folder


@pytest.mark.parametrize(
    ("version", "files", "quota"),
    [
        (V2, {"cpu.max": "150000 100000\n"}, 1.5),
        (V2, {"cpu.max": "max 100000\n"}, None),
        (V1, {"cpu.cfs_quota_us": "250000\n", "cpu.cfs_period_us": "100000\n"}, 2.5),
        (V1, {"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_both_cgroup_versions_are_read(tmp_path, version, files, quota):
    assert cpu_quota(fake_proc(tmp_path, version, files)) == quota


def test_the_tightest_ancestor_binds(tmp_path):
    files = {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "800000 100000", "other/cpu.max": "1000 100000"}
    assert cpu_quota(fake_proc(tmp_path, V2, files, "/pod/job")) == 2


def test_a_container_sees_its_own_group_as_the_root(tmp_path):
    files = {"cpu.cfs_quota_us": "300000", "cpu.cfs_period_us": "100000"}
    assert cpu_quota(fake_proc(tmp_path, V1, files, "/docker/abc", mount_root="/docker/abc")) == 3


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert cpu_quota(tmp_path) is None


@given(st.text("0123456789 -max\n", max_size=12))
def test_any_quota_file_gives_a_positive_quota_or_none(tmp_path_factory, content):
    quota = cpu_quota(fake_proc(tmp_path_factory.getbasetemp() / "proc", V2, {"cpu.max": content}))
    assert quota is None or quota > 0


@pytest.mark.parametrize(("quota", "expected"), [(None, 16), (8.0, 8), (1.5, 1), (0.2, 1), (64.0, 16)])
def test_cores_are_the_least_of_quota_affinity_and_hardware(monkeypatch, quota, expected):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 96)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self: list(range(16)), raising=False)
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    assert cores.available_cores() == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity masks")
def test_a_process_pinned_to_one_core_has_one(python):
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert python("-c", f"{pin}; from fulltilt.hardware import cores; print(cores.available_cores())").out == "1\n"


BOUND = """
import json, os, sys
from pathlib import Path
import torch, fulltilt as ft
from fulltilt.data.parallel import in_parallel
from fulltilt.hardware.cores import available_cores

FOLDER = sys.argv[1]

def mask(_=None):
    return sorted(os.sched_getaffinity(0))

class Masks(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, index):
        kind = "loader" if torch.utils.data.get_worker_info() else "worker"
        Path(FOLDER, f"{kind}-{os.getpid()}").write_text(json.dumps(mask()))
        return torch.ones(3), index % 2

before = mask()
ft.fit(torch.nn.Linear(3, 2), Masks(), epochs=1, batch_size=4, workers=2, device="cpu")
ft.fit(torch.nn.Linear(3, 2), torch.utils.data.DataLoader(Masks(), 4, num_workers=1), epochs=1, device="cpu")
print(json.dumps([available_cores(), before, mask(), next(in_parallel(mask, [0]))]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or cores.available_cores() < 2, reason="needs Linux and two cores")
@pytest.mark.parametrize("setting", ["OMP_PROC_BIND=close", "OMP_PLACES=cores"])
def test_openmps_binding_of_the_main_thread_holds_nothing_else_to_its_core(tmp_path, setting):
    environment, everywhere = os.environ | dict([setting.split("=")]), sorted(os.sched_getaffinity(0))
    done = subprocess.run([sys.executable, "-c", BOUND, tmp_path], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    count, before, after, of_decoders = json.loads(done.stdout.splitlines()[-1])
    assert (count, after, of_decoders) == (cores.available_cores(), before, everywhere)
    assert before != everywhere
    first, second = (set(json.loads(file.read_text())) for file in tmp_path.glob("worker-*"))
    assert first.isdisjoint(second)
    assert {file.read_text() for file in tmp_path.glob("loader-*")} == {json.dumps(everywhere)}
