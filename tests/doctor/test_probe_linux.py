"""The probe on stand-in trees of Linux, WSL, containers and macOS."""

import json
import shutil
import subprocess

import pytest
from stand_in_machines import (
    LINUX_LIBRARIES,
    NOT_LOADED,
    UUIDS,
    StandIn,
    cim_listing,
    cudnn_header,
    linux_with_driver,
    nvcc_banner,
)

from fulltilt.doctor.probe.driver import DriverAnswer, ask_driver
from fulltilt.doctor.probe.machine import Machine
from fulltilt.doctor.rules import diagnose
from fulltilt.doctor.snapshot import Compiler, Driver, Gpu, System
from fulltilt.hardware.gpus import has_gpu

PCI_IDS = """\
1002  Advanced Micro Devices, Inc. [AMD/ATI]
\t2204  A card of another vendor
\t740f  Aldebaran/MI200 [Instinct MI210]
10de  NVIDIA Corporation
\t2203  GA102 [GeForce RTX 3090 Ti]
# A comment
\t2204  GA102 [GeForce RTX 3090]
\t\t147d 10de  Founders Edition
10df  Emulex Corporation
"""
NVML = r"""
#include <string.h>
#include <unistd.h>
int nvmlInitWithFlags(unsigned flags) { return START; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "570.153.02"); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12080; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) { *card = card; return index ? 0 : 15; }
int nvmlDeviceGetName(void *card, char *text, unsigned size) { strcpy(text, "NVIDIA GeForce RTX 5090"); return 0; }
int nvmlDeviceGetUUID(void *card, char *text, unsigned size) { strcpy(text, "GPU-5ba0"); return 0; }
int nvmlDeviceGetCudaComputeCapability(void *card, int *major, int *minor) { *major = 12; *minor = 0; return 0; }
"""


@pytest.fixture
def linux(tmp_path):
    return linux_with_driver(tmp_path)


@pytest.fixture
def bare(tmp_path):
    return StandIn(tmp_path, "Linux", PATH="/usr/bin")


def errors(machine):
    return {finding.code for finding in diagnose(machine.snapshot()) if finding.severity == "error"}


def test_working_driver(linux):
    linux.tool("/usr/bin/gcc", "Using built-in specs.\ngcc version 11.4.0 (Ubuntu 11.4.0-1ubuntu1~22.04) \n")
    snapshot = linux.snapshot()
    assert snapshot.os == System("Linux", machine="x86_64", distribution="ubuntu", release="22.04")
    assert snapshot.gpus == [Gpu("nvidia", "NVIDIA GeForce RTX 3090", "8.6", kernel_driver="nvidia")]
    assert snapshot.driver == Driver("550.107.02", "550.107.02", cuda="12.4")
    assert snapshot.host_compiler == Compiler("gcc", "11.4.0")


def test_empty_machine(bare):
    snapshot = bare.snapshot()
    assert (snapshot.gpus, snapshot.driver, snapshot.toolkits, snapshot.cudnn) == ([], None, [], [])
    assert (snapshot.host_compiler, snapshot.env, snapshot.packages) == (None, {}, {})


@pytest.mark.skipif(not shutil.which("gcc"), reason="there is no gcc")
@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("0", DriverAnswer("570.153.02", "12.8", [Gpu("nvidia", "NVIDIA GeForce RTX 5090", "12.0")], ["GPU-5ba0"])),
        ("9", DriverAnswer(error="Failed to initialize NVML: Driver Not Loaded")),
        ("pause()", DriverAnswer(error="The driver did not answer within 1 seconds.")),
    ],
)
def test_pynvml_on_a_stand_in_library_with_one_lost_card(tmp_path, start, expected):
    command = ["gcc", "-shared", "-fPIC", f"-DSTART={start}", "-xc", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(command, input=NVML, text=True, check=True)
    seconds = 1 if start == "pause()" else 60
    machine = Machine("Linux", env={"LD_LIBRARY_PATH": str(tmp_path)}, root=tmp_path, tool_seconds=seconds)
    assert ask_driver(machine) == expected


@pytest.mark.parametrize(
    "line",
    [
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.90.07  Fri May 31 09:35:42 UTC 2024",
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  550.90.07  Release Build  (builder@host)",
    ],
)
def test_update_without_a_reboot(linux, line):
    linux.remove("/sys/module/nvidia")
    linux.write("/proc/driver/nvidia/version", line + "\nGCC version:  gcc version 12.3.0\n")
    said = "Failed to initialize NVML: Driver/library version mismatch"
    linux.tool("/usr/bin/nvidia-smi", said + "\nNVML library version: 550.107\n")
    assert linux.snapshot().driver == Driver("550.107.02", "550.90.07", said)
    assert errors(linux) == {"driver-library-mismatch"}


def test_secure_boot_leaves_nouveau_in_charge(linux):
    linux.remove("/sys")
    linux.pci(1, 0x10DE, 0x2204, driver="nouveau")
    linux.write("/usr/share/hwdata/pci.ids", PCI_IDS)
    linux.write("/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c", "\6\0\0\0\1")
    linux.tool("/usr/bin/nvidia-smi", NOT_LOADED)
    snapshot = linux.snapshot()
    assert snapshot.gpus == [Gpu("nvidia", "GA102 [GeForce RTX 3090]", kernel_driver="nouveau")]
    assert snapshot.driver == Driver(error=NOT_LOADED.strip())
    assert snapshot.os.secure_boot
    assert errors(linux) == {"driver-not-loaded"}


def test_a_stub_is_no_driver(bare):
    stubs = bare.env["LD_LIBRARY_PATH"] = "/usr/local/cuda/lib64/stubs"
    bare.write(f"{stubs}/libcuda.so")
    bare.link(f"{stubs}/libcuda.so.1", "libcuda.so")
    assert bare.snapshot().driver is None


def test_compat_package(linux):
    linux.library("/usr/local/cuda-13.0/compat", "libcuda", "580.65.06", short="1")
    assert linux.snapshot().driver.compat_libraries is None
    linux.env["LD_LIBRARY_PATH"] = "/usr/local/cuda-13.0/compat"
    assert linux.snapshot().driver == Driver("550.107.02", "550.107.02", cuda="12.4", compat_libraries="580.65.06")


def test_container_sees_only_the_cards_it_was_given(linux):
    linux.write("/.dockerenv")
    linux.pci(2, 0x10DE, 0x2204, driver="nvidia")
    linux.install("cupy-cuda12x", "13.3.0")
    assert len(linux.snapshot().gpus) == 1
    for path in ("/usr/bin/nvidia-smi", "/dev/nvidiactl", LINUX_LIBRARIES):
        linux.remove(path)
    assert errors(linux) == {"container-no-gpu"}


def test_wsl(bare):
    bare.write("/proc/sys/kernel/osrelease", "5.15.153.1-microsoft-standard-WSL2\n")
    bare.write("/run/systemd/container", "wsl\n")
    powershell = "/mnt/c/Windows/System32/WindowsPowerShell/v1.0/powershell.exe"
    bare.tool(powershell, cim_listing(("NVIDIA GeForce RTX 3070", "VEN_10DE&DEV_2484")))
    assert errors(bare) == {"driver-not-loaded"}

    bare.write("/usr/lib/wsl/lib/libcuda.so.1")
    bare.ldconfig("/usr/lib/wsl/lib/libcuda.so.1")
    bare.nvidia_smi("/usr/lib/wsl/lib/nvidia-smi", "wsl", ("NVIDIA GeForce RTX 3070", "8.6"))
    snapshot = bare.snapshot()
    assert (snapshot.os.wsl, snapshot.os.container, snapshot.driver) == (True, False, Driver("516.94", cuda="11.7"))
    assert has_gpu(bare.root)

    bare.library(LINUX_LIBRARIES, "libcuda", "535.183.01", short="1")
    assert bare.snapshot().driver.linux_libraries_in_wsl == [f"{LINUX_LIBRARIES}/libcuda.so.535.183.01"]


def test_other_vendors_without_consoles(bare):
    bare.write("/usr/share/misc/pci.ids", PCI_IDS)
    bare.pci(1, 0x1A03, 0x2000, driver="ast")
    bare.pci(2, 0x1002, 0x740F, kind=0x038000, driver="amdgpu")
    bare.pci(3, 0x8086, 0x56A0)
    bare.write("/sys/class/kfd/kfd/topology/nodes/0/properties", "gfx_target_version 0\ndevice_id 0\n")
    bare.write("/sys/class/kfd/kfd/topology/nodes/1/properties", "gfx_target_version 90010\ndevice_id 29711\n")
    instinct = Gpu("amd", "Aldebaran/MI200 [Instinct MI210]", gfx="gfx90a", kernel_driver="amdgpu")
    assert bare.snapshot().gpus == [instinct, Gpu("intel", "PCI device 8086:56a0")]


@pytest.mark.parametrize(
    ("vendor", "device", "kind", "expected"),
    [
        pytest.param(0x10DE, 0x1EB8, 0x030200, True, id="Tesla T4"),
        pytest.param(0x1002, 0x744C, 0x030000, True, id="Radeon RX 7900"),
        pytest.param(0x1002, 0x74A1, 0x120000, True, id="Instinct MI300X"),
        pytest.param(0x10DE, 0x1AEF, 0x040300, False, id="NVIDIA audio"),
        pytest.param(0x1002, 0x15DD, 0x030000, False, id="Raven"),
        pytest.param(0x8086, 0x3E9B, 0x030000, False, id="UHD 630"),
        pytest.param(0x1A03, 0x2000, 0x030000, False, id="ASPEED"),
    ],
)
def test_has_gpu(bare, vendor, device, kind, expected):
    bare.write("/sys/bus/pci/devices/0000:00:00.0/class", "not a number")
    bare.pci(1, vendor, device, kind)
    assert has_gpu(bare.root) is expected


def test_toolkits_in_the_order_of_use(bare):
    for version in ("11.8", "12.2", "9.0"):
        root = f"/usr/local/cuda-{version}"
        bare.tool(f"{root}/bin/nvcc", nvcc_banner(f"{version}.89"))
        bare.write(f"{root}/targets/x86_64-linux/lib/libcudart.so.{version}")
        bare.link(f"{root}/lib64", "targets/x86_64-linux/lib")
    bare.link("/usr/local/cuda", "cuda-11.8")
    bare.write("/usr/bin/nvcc", '#!/bin/sh\nexec /usr/local/cuda/bin/nvcc "$@"\n')
    bare.ldconfig("/usr/local/cuda-12.2/targets/x86_64-linux/lib/libcudart.so.12.2")
    assert [(each.path, each.version, each.on_path, each.runtime_on_path) for each in bare.snapshot().toolkits] == [
        ("/usr/local/cuda-11.8", "11.8", True, False),
        ("/usr/local/cuda-12.2", "12.2", True, True),
        ("/usr/local/cuda-9.0", "9.0", False, False),
    ]


def test_debian_packages(bare):
    bare.link("/lib", "usr/lib")
    bare.library(LINUX_LIBRARIES, "libcudart", "11.5.117", short="11.0")
    bare.write(f"{LINUX_LIBRARIES}/libcudnn.so.8")
    bare.write("/usr/include/cudnn.h", cudnn_header(7, 6, 5))
    bare.write("/usr/include/x86_64-linux-gnu/cudnn_version_v8.h", cudnn_header(8, 9, 7))
    bare.ldconfig("/lib/x86_64-linux-gnu/libcudart.so.11.0", "/lib/x86_64-linux-gnu/libcudnn.so.8")
    snapshot = bare.snapshot()
    assert [(each.path, each.version, each.on_path) for each in snapshot.toolkits] == [("/usr", "11.5", True)]
    assert [(each.version, each.on_path) for each in snapshot.cudnn] == [("8.9.7", True)]


def test_cudnn_in_the_order_of_the_loader(bare):
    bare.env.update(HOME="/data/ana", USER="ana", LD_LIBRARY_PATH="/data/ana/cudnn/lib64/:/nowhere")
    bare.library("/data/ana/cudnn/lib64", "libcudnn", "8.0.3")
    bare.library("/opt/cudnn/lib", "libcudnn", "8.9.7")
    bare.library("/usr/local/cuda/lib64", "libcudnn", "9.1.0")  # copied in after the last ldconfig
    bare.library("/usr/local/cuda/lib64", "libcudart", "12.2.140")
    bare.ldconfig("/usr/local/cuda/lib64/libcudart.so.12", "/opt/cudnn/lib/libcudnn.so.8", "/gone/libcudnn.so.7")
    snapshot = bare.snapshot()
    assert [(each.path, each.version, each.on_path) for each in snapshot.cudnn] == [
        ("~/cudnn/lib64", "8.0.3", True),
        ("/opt/cudnn/lib", "8.9.7", True),
        ("/usr/local/cuda/lib64", "9.1.0", False),
    ]
    assert snapshot.env == {"LD_LIBRARY_PATH": "~/cudnn/lib64/:/nowhere"}


def test_conda_libraries_on_the_wrong_variable(linux):
    linux.library("/opt/conda/envs/tf/lib", "libcudart", "11.2.152", short="11.0")
    linux.library("/opt/conda/envs/tf/lib", "libcudnn", "8.1.0")
    linux.env["PATH"] = "/opt/conda/envs/tf/lib:/usr/bin"
    linux.install("tensorflow", "2.9.1")
    assert errors(linux) == {"library-not-on-path"}


@pytest.mark.parametrize(
    ("value", "recorded"),
    [
        ("", ""),
        ("-1", "-1"),
        (f"{UUIDS[1]},{UUIDS[0][:8]}", "1,0"),
        ("GPU-ffffffff", "<uuid of no card>"),
        (f"MIG-{UUIDS[0]}/1/0", "MIG-GPU-<uuid>/1/0"),
    ],
)
def test_visible_devices(linux, value, recorded):
    linux.nvidia_smi("/usr/bin/nvidia-smi", "615", ("NVIDIA A100", "8.0"), ("NVIDIA A100", "8.0"))
    linux.env.update(CUDA_VISIBLE_DEVICES=value, EDITOR="vi", CUDA_LICENCE="private")
    assert linux.snapshot().env == {"CUDA_VISIBLE_DEVICES": recorded}


def test_macos(tmp_path):
    mac = StandIn(tmp_path, "Darwin", PATH="/usr/bin")
    cards = [
        {"_name": "Apple M2 Pro", "spdisplays_vendor": "sppci_vendor_Apple", "sppci_model": "Apple M2 Pro"},
        {"spdisplays_vendor": "sppci_vendor_amd", "sppci_model": "Radeon Pro 560X"},
    ]
    mac.tool("/usr/sbin/system_profiler", json.dumps({"SPDisplaysDataType": cards}, indent=2))
    mac.tool("/usr/bin/gcc", "Apple clang version 15.0.0 (clang-1500.3.9.4)\nTarget: arm64-apple-darwin23.4.0\n")
    assert mac.snapshot().host_compiler is None
    mac.tool("/usr/bin/xcode-select", "/Library/Developer/CommandLineTools\n")
    snapshot = mac.snapshot()
    assert snapshot.gpus == [Gpu("apple", "Apple M2 Pro"), Gpu("amd", "Radeon Pro 560X")]
    assert (snapshot.driver, snapshot.host_compiler) == (None, Compiler("clang", "15.0.0"))
