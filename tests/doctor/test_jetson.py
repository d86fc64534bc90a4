"""Jetson boards, whose driver, CUDA and builds all come with JetPack."""

import re
import shutil
import subprocess

import pytest
from set_ups import CPU_TORCH, LINUX, TORCH, card, driver, faults_of, findings_of, set_up, toolkit
from stand_in_machines import StandIn

from fulltilt.doctor.rules import diagnose
from fulltilt.doctor.snapshot import Driver, Gpu, Jetson

ARM = LINUX | {"machine": "aarch64", "distribution": "ubuntu"}
FOR_JETPACK = {"version": "2.5.0a0+872d972e41.nv24.08", "cuda": "12.6", "archs": ["sm_87"]}
SERVER_ARCHS = ["sm_80", "sm_90", "sm_100", "sm_110", "sm_120"]
FAILED = {"outcome": "finished", "devices": [{"device": "cuda:0", "is_gpu": True, "error": "CUBLAS_STATUS_ALLOC"}]}
FOR_OTHER_MACHINES = (
    r"index-url|ubuntu-drivers|dkms|--gpus all|toolkit-archive|cudnn-archive|and-cuda|jax\[|\[ctk|pip.* torch="
)
LIBCUDA = r"""
int cuDriverGetVersion(int *version) { *version = 11040; return 0; }
int cuInit(unsigned flags) { return START; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = which == 75 ? 8 : 7; return 0; }
"""


def board(packages=None, capability="8.7", cuda="12.6", **changes):
    usual = {"os": ARM, "python": "3.10.12", "gpus": [card(capability)], "driver": driver("540.4.0", cuda=cuda)}
    return set_up(packages, **usual | changes)


def built(cuda, *archs):
    return {"torch": {"version": f"2.14.0+cu{cuda.replace('.', '')}", "cuda": cuda, "archs": list(archs)}}


@pytest.mark.parametrize(
    ("code", "snapshot"),
    [
        ("arch-unsupported", board()),
        ("arch-unsupported", board(built("10.2", "sm_50"), "5.3", "10.2")),
        ("arch-unsupported", board(built("11.4", "sm_70"), "7.2", "11.4")),
        ("cpu-only-build", board({"torch": CPU_TORCH})),
        ("cpu-only-build", board({"jax": "0.6.2"})),
        ("driver-too-old", board(built("13.0", *SERVER_ARCHS))),
        ("driver-too-old", board({"torch": FOR_JETPACK}, driver=driver("35.4.1"), jetson={"l4t": "35.4.1"})),
        ("driver-too-old", board({"cupy-cuda13x": "14.0.1"}, toolkits=[toolkit("13.0")])),
        ("driver-not-loaded", board(driver=None)),
        ("container-no-gpu", board(os=ARM | {"container": True}, driver=None)),
        ("cuda-runtime-missing", board({"cupy-cuda12x": "14.0.1"})),
        ("cudnn-missing", board({"tensorflow": {"version": "2.16.1", "cuda": "12.2"}}, toolkits=[toolkit("12.6")])),
        ("torchvision-mismatch", board({"torch": FOR_JETPACK, "torchvision": "0.24.0"})),
        ("trial-failed", board({"torch": TORCH | {"archs": ["compute_80"], "trial": FAILED}})),
        ("trial-failed", board({"torch": TORCH | {"trial": FAILED}}, gpus=[card(None, name="Orin (nvgpu)")])),
        (
            "library-missing",
            board(
                {"torch": {"trial": {"outcome": "import-failed", "error": "libcudss.so.0: cannot open shared object"}}}
            ),
        ),
        ("opencl-no-platform", board({"pyopencl": "2025.1"}, opencl_platforms=[])),
        ("tensorflow-cpu-build", board({"tensorflow": "2.18.0"})),
        ("no-framework", board({})),
    ],
)
def test_every_fix_is_for_a_jetson(code, snapshot):
    assert set(faults_of(snapshot)) <= {code}
    fix = findings_of(snapshot)[code].fix
    assert re.search("JetPack|Jetson", fix)
    assert not re.search(FOR_OTHER_MACHINES, fix)


@pytest.mark.parametrize(
    "snapshot",
    [
        board({"torch": FOR_JETPACK}),
        board({"torch": FOR_JETPACK}, driver=driver("540.4.0", kernel_module="540.3.0", cuda="12.6")),
        board(built("11.4", "sm_72", "sm_87"), "7.2", driver=driver("35.4.1", cuda="11.4")),
        board(built("13.0", *SERVER_ARCHS), "11.0", "13.0"),
        board(built("13.2", *SERVER_ARCHS), cuda="13.2"),
        board({"tensorflow": "2.16.1+nv24.8"}),
    ],
)
def test_a_build_that_suits_the_board_has_no_fault(snapshot):
    assert faults_of(snapshot) == []


def test_a_jetsons_kernels_do_not_run_on_a_desktop_card():
    assert faults_of(set_up({"torch": FOR_JETPACK}, gpus=[card("8.9")])) == ["arch-unsupported"]


@pytest.mark.parametrize(("capability", "cuda", "variant"), [("11.0", "13.0", "cu130"), ("8.7", "13.2", "cu132")])
def test_from_jetpack_7_the_ordinary_wheels_are_recommended(capability, cuda, variant):
    snapshot = board({"torch": CPU_TORCH}, capability, cuda, python="3.12.3")
    assert findings_of(snapshot)["cpu-only-build"].fix.endswith(f"whl/{variant}")


def test_the_fix_names_the_python_that_nvidia_builds_for():
    assert "Python 3.10" in findings_of(board(python="3.11.9"))["arch-unsupported"].fix
    assert "Python 3.10" not in findings_of(board())["arch-unsupported"].fix


def test_a_user_outside_the_video_group_is_told_so():
    trial = {"outcome": "finished", "error": "NvRmMemInitNvmap failed with Permission denied"}
    for snapshot in (
        board({"torch": FOR_JETPACK | {"trial": trial}}),
        board({"torch": FOR_JETPACK}, jetson={"may_open_gpu": False}),
    ):
        assert faults_of(snapshot) == ["jetson-no-permission"]
        assert "usermod" in findings_of(snapshot)["jetson-no-permission"].fix


@pytest.fixture
def jetpack_5(tmp_path):
    """It has no NVML, no nvidia-smi and no card on the PCI bus."""
    machine = StandIn(tmp_path, "Linux", PATH="/usr/bin", LD_LIBRARY_PATH=str(tmp_path))
    machine.architecture = "aarch64"
    machine.write("/etc/nv_tegra_release", "# R35 (release), REVISION: 4.1, GCID: 33958178, BOARD: t186ref\n")
    machine.write("/proc/device-tree/model", "NVIDIA Orin Nano Developer Kit\0")
    machine.write("/proc/device-tree/compatible", "nvidia,p3767-0003\0nvidia,tegra234\0")
    machine.write("/dev/nvmap")
    return machine


def with_libcuda(machine, start):
    if not shutil.which("gcc"):
        pytest.skip("there is no gcc")
    library = f"{machine.env['LD_LIBRARY_PATH']}/libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", f"-DSTART={start}", "-xc", "-", "-o", library]
    subprocess.run(command, input=LIBCUDA, text=True, check=True)
    machine.real_scripts.add("libcuda")


def test_the_probe_finds_a_board_that_has_no_nvml(jetpack_5):
    with_libcuda(jetpack_5, start=0)
    snapshot = jetpack_5.snapshot()
    assert snapshot.jetson == Jetson("NVIDIA Orin Nano Developer Kit", "35.4.1", may_open_gpu=True)
    assert snapshot.gpus == [Gpu("nvidia", "Jetson Orin", "8.7")]
    assert snapshot.driver == Driver("35.4.1", cuda="11.4")
    jetpack_5.remove("/proc/device-tree")  # as Docker hides it
    assert jetpack_5.snapshot().gpus == snapshot.gpus


def test_the_probe_sees_that_the_gpu_may_not_be_opened(jetpack_5, monkeypatch):
    with_libcuda(jetpack_5, start=801)
    monkeypatch.setattr(jetpack_5, "may_read", lambda path: False)
    snapshot = jetpack_5.snapshot()
    assert "801" in snapshot.driver.error
    assert [finding.code for finding in diagnose(snapshot)] == ["jetson-no-permission"]


def test_the_probe_fills_in_what_nvidia_smi_leaves_out(jetpack_5):
    jetpack_5.nvidia_smi("/usr/bin/nvidia-smi", "550", ("Orin (nvgpu)", None))
    assert jetpack_5.snapshot().gpus == [Gpu("nvidia", "Orin (nvgpu)", "8.7")]


def test_a_container_without_nvidias_runtime_is_known_by_the_kernel(jetpack_5):
    for path in ("/etc/nv_tegra_release", "/proc/device-tree", "/dev/nvmap"):
        jetpack_5.remove(path)
    jetpack_5.write("/.dockerenv")
    jetpack_5.install("cupy-cuda12x", "13.3.0")
    assert jetpack_5.snapshot().jetson is None
    jetpack_5.write("/proc/sys/kernel/osrelease", "5.15.148-tegra\n")
    (finding,) = diagnose(jetpack_5.snapshot())
    assert "--runtime nvidia" in finding.fix
