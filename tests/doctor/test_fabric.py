"""Machines whose cards are joined by NVSwitch, and so need Fabric Manager."""

import shutil
import subprocess

import pytest
from set_ups import CONTAINER, TORCH, card, driver, faults_of, findings_of, set_up
from stand_in_machines import linux_with_driver

from fulltilt.doctor.probe.driver import ask_driver
from fulltilt.doctor.probe.machine import Machine
from fulltilt.doctor.rules import diagnose
from fulltilt.doctor.snapshot import Fabric

CPU = {"device": "cpu", "is_gpu": False}
ERROR_802 = "Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"
STOPPED = {"switches": 4, "manager_version": "550.54.14", "manager_running": False}
NVML = r"""
#include <string.h>
struct fabric { unsigned char cluster[16]; int status; unsigned clique; unsigned char state; };
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "570.153.02"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) { *card = card; return 0; }
int nvmlDeviceGetGpuFabricInfo(void *card, struct fabric *it) { it->state = STATE; it->status = STATUS; return 0; }
"""


def hgx(error=ERROR_802, capability="9.0", **changes):
    trial = error and {"outcome": "finished", "error": error, "devices": [CPU]}
    return set_up({"torch": TORCH | {"archs": None, "trial": trial}}, gpus=[card(capability)] * 8, **changes)


def advice(snapshot):
    assert faults_of(snapshot) == ["fabric-not-ready"]
    finding = findings_of(snapshot)["fabric-not-ready"]
    assert "pip" not in finding.fix
    return f"{finding.message}\n{finding.fix}"


@pytest.mark.parametrize(
    ("name", "trial"),
    [
        ("torch", {"outcome": "finished", "error": "cuda runtime error (802) : system not yet initialized"}),
        ("torch", {"outcome": "crashed", "error": f"Killed by SIGABRT\n{ERROR_802}"}),
        ("torch", {"outcome": "finished", "devices": [{"device": "cuda:0", "is_gpu": True, "error": ERROR_802}]}),
        ("tensorflow", {"outcome": "finished", "error": "failed call to cuInit: CUDA_ERROR_SYSTEM_NOT_READY"}),
        ("cupy-cuda12x", {"outcome": "import-failed", "error": "CUDARuntimeError: cudaErrorSystemNotReady"}),
    ],
)
def test_error_802_is_recognised_in_every_framework(name, trial):
    wheels = {"nvidia-cuda-runtime-cu12": "12.5.82", "nvidia-cudnn-cu12": "9.3.0"}
    version = {"torch": "2.5.1+cu124", "tensorflow": "2.18.0"}.get(name, "13.3.0")
    assert "Fabric Manager" in advice(set_up({name: {"version": version, "trial": trial}, **wheels}))


@pytest.mark.parametrize("error", [ERROR_802, None])
def test_a_stopped_manager_is_started_and_not_installed_again(error):
    said = advice(hgx(error, fabric=STOPPED))
    assert "systemctl enable --now nvidia-fabricmanager" in said
    assert "apt install" not in said


@pytest.mark.parametrize(("installed", "cause"), [(None, "is not installed"), ("550.90.07", "is version 550.90.07")])
def test_the_manager_must_be_the_drivers_version(installed, cause):
    said = advice(hgx(fabric=STOPPED | {"manager_version": installed}))
    assert cause in said
    assert '"nvidia-fabricmanager-550=550.54.14-*"' in said


def test_a_running_manager_is_given_time_and_its_log_is_read():
    said = advice(hgx(fabric=STOPPED | {"manager_running": True, "card_states": ["in progress"] * 8}))
    assert "journalctl" in said
    assert "apt install" not in said


def test_in_a_container_the_fix_is_for_the_host():
    said = advice(hgx(os=CONTAINER, fabric={"switches": 4}))
    assert "on the host" in said
    assert "is not installed" not in said


def test_blackwell_also_needs_the_subnet_manager():
    assert "nvlsm" in advice(hgx(None, "10.0", fabric={"card_states": ["in progress"]}))
    assert "nvlsm" not in advice(hgx())


def test_an_unreadable_driver_version_stays_out_of_the_commands():
    assert "apt install" not in advice(hgx(driver=driver("$(reboot)")))


def test_a_sound_fabric_is_left_alone():
    ran = {"outcome": "finished", "devices": [{"device": "cuda:0", "is_gpu": True}]}
    for snapshot in (
        set_up({"torch": TORCH | {"trial": ran}}, fabric=STOPPED),
        hgx(None, fabric=STOPPED | {"manager_running": True}),
        hgx(None, fabric=STOPPED | {"card_states": ["completed"] * 8}),
        hgx(None, fabric=STOPPED | {"switches": 0}),
        hgx(None, os=CONTAINER, fabric={"switches": 4}),
    ):
        assert faults_of(snapshot) == []
    assert faults_of(hgx("CUDA unknown error at line 802")) == ["gpu-not-seen"]


@pytest.fixture
def server(tmp_path):
    machine = linux_with_driver(tmp_path)
    machine.write("/proc/1/comm", "systemd\n")
    return machine


def test_the_probe_records_switches_and_the_manager(server):
    assert server.snapshot().fabric is None
    server.pci(5, 0x10DE, 0x22A3, kind=0x068000)
    server.pci(6, 0x10DE, 0x22A3, kind=0x068000)
    assert server.snapshot().fabric == Fabric(2, manager_running=False)
    server.tool("/usr/bin/nv-fabricmanager", "Fabric Manager version is : 550.90.07\n")
    assert [finding.code for finding in diagnose(server.snapshot())] == ["fabric-not-ready"]
    server.write("/proc/812/comm", "nv-fabricmanage\n")
    assert server.snapshot().fabric == Fabric(2, "550.90.07", manager_running=True)


def test_the_probe_does_not_guess_at_processes_that_it_cannot_see(server):
    server.write("/proc/driver/nvidia-nvswitch/devices/0000:05:00.0/information")
    server.write("/.dockerenv")
    assert server.snapshot().fabric == Fabric(1)
    server.remove("/.dockerenv")
    server.remove("/proc/1")
    assert server.snapshot().fabric == Fabric(1)


def test_a_framework_that_only_logs_the_error_is_heard(server):
    source = "print('cuInit(0) failed: CUDA_ERROR_SYSTEM_NOT_READY', flush=True); devices = list"
    server.install("jax", "0.5.3", jax=source)
    server.install("jax-cuda12-plugin", "0.5.3")
    assert [finding.code for finding in diagnose(server.snapshot(only=None))] == ["fabric-not-ready"]


@pytest.mark.skipif(not shutil.which("gcc"), reason="there is no gcc")
@pytest.mark.parametrize(
    ("state", "status", "expected"), [(0, 0, []), (2, 0, ["in progress"]), (3, 0, ["completed"]), (3, 999, ["failed"])]
)
def test_nvml_tells_whether_each_card_has_joined(tmp_path, state, status, expected):
    command = ["gcc", "-shared", "-fPIC", f"-DSTATE={state}", f"-DSTATUS={status}", "-xc", "-", "-o"]
    subprocess.run([*command, tmp_path / "libnvidia-ml.so.1"], input=NVML, text=True, check=True)
    machine = Machine("Linux", env={"LD_LIBRARY_PATH": str(tmp_path)}, root=tmp_path, tool_seconds=60)
    assert ask_driver(machine).fabric_states == expected
