"""The probe on stand-in Windows trees, and through to the findings."""

from dataclasses import replace

import pytest
from stand_in_machines import (
    CUDA_10_1,
    CUSTOMIZATIONS,
    POWERSHELL,
    STUDIO_2019,
    VSWHERE,
    WINDOWS_SMI,
    cim_listing,
    cudnn_header,
    windows_with_tensorflow_2_3,
)

from fulltilt.doctor.rules import diagnose
from fulltilt.doctor.snapshot import Compiler, Cudnn, Driver, Gpu, VisualStudio


@pytest.fixture
def windows(tmp_path):
    return windows_with_tensorflow_2_3(tmp_path)


def codes(machine):
    # The stand-in environment runs this Python, which is later than any that TensorFlow 2.3 has.
    return {finding.code for finding in diagnose(replace(machine.snapshot(), python="3.8.5"))}


def test_every_part_is_recorded(windows):
    snapshot = windows.snapshot()
    assert snapshot.gpus == [Gpu("nvidia", "GeForce GTX 1650"), Gpu("intel", "Intel(R) UHD Graphics 630")]
    assert snapshot.driver == Driver("451.67", cuda="11.0")
    [toolkit] = snapshot.toolkits
    assert (toolkit.path, toolkit.version, toolkit.on_path, toolkit.has_nvcc) == (CUDA_10_1, "10.1", True, True)
    assert toolkit.newest_compiler == {"msvc": "19.29"}
    assert snapshot.cudnn == [Cudnn(CUDA_10_1 + r"\bin", "7.6.5", True, ["cudnn64_7.dll"])]
    assert snapshot.host_compiler == Compiler("msvc", "19.27.29110")
    assert snapshot.visual_studio == [VisualStudio("2019", ["10.1"], STUDIO_2019)]
    path = rf"{CUDA_10_1}\bin;{CUDA_10_1}\libnvvp"
    assert snapshot.env == {"CUDA_PATH": CUDA_10_1, "CUDA_PATH_V10_1": CUDA_10_1, "PATH": path}


def test_tensorflow_2_3_with_cuda_10_1_is_healthy(windows):
    assert codes(windows) == {"healthy"}


@pytest.mark.parametrize(
    ("removed", "expected"),
    [
        ([WINDOWS_SMI, r"C:\Windows\System32\nvcuda.dll"], {"driver-not-loaded"}),
        ([WINDOWS_SMI, r"C:\Windows\System32\nvcuda.dll", POWERSHELL], {"no-nvidia-gpu"}),
        ([CUDA_10_1], {"cuda-runtime-missing", "cudnn-missing"}),
        ([CUDA_10_1 + r"\bin\nvcc.exe", CUDA_10_1 + r"\bin\cudart64_101.dll"], {"cuda-runtime-missing"}),
        ([CUDA_10_1 + r"\bin\cudnn64_7.dll"], {"cudnn-missing"}),
        ([CUDA_10_1 + r"\bin\cudart64_101.dll"], {"library-missing"}),
        ([CUDA_10_1 + r"\bin\cublas64_10.dll"], {"library-missing"}),
        ([CUSTOMIZATIONS], {"vs-integration-missing", "healthy"}),
        ([CUSTOMIZATIONS + r"\Nvda.Build.CudaTasks.v10.1.dll"], {"vs-integration-missing", "healthy"}),
        ([STUDIO_2019, VSWHERE], {"visual-studio-missing", "healthy"}),
    ],
)
def test_each_missing_piece_has_its_own_finding(windows, removed, expected):
    for path in removed:
        windows.remove(path)
    assert codes(windows) == expected


def test_toolkit_off_the_path(windows):
    windows.env["PATH"] = r"C:\Windows\System32"
    assert codes(windows) == {"library-not-on-path"}


def test_older_cudnn(windows):
    windows.write(CUDA_10_1 + r"\include\cudnn.h", cudnn_header(7, 4, 1))
    assert codes(windows) == {"cudnn-wrong-version"}


def test_later_toolset(windows):
    windows.write(STUDIO_2019 + r"\VC\Auxiliary\Build\Microsoft.VCToolsVersion.default.txt", "14.38.33130")
    assert codes(windows) == {"host-compiler-too-new", "healthy"}


def test_visual_studio_is_found_without_vswhere(windows):
    windows.remove(VSWHERE)
    newer = r"C:\Program Files\Microsoft Visual Studio\18\Insiders"
    windows.write(newer + r"\VC\Tools\MSVC\14.50.35717\bin\cl.exe")
    snapshot = windows.snapshot()
    assert snapshot.visual_studio == [VisualStudio("2026", [], newer), VisualStudio("2019", ["10.1"], STUDIO_2019)]
    assert snapshot.host_compiler == Compiler("msvc", "19.50.35717")


def test_layouts_of_cuda_13_and_cudnn_9(windows):
    cuda, cudnn = CUDA_10_1.replace("10.1", "13.0"), r"C:\Program Files\NVIDIA\CUDNN\v9.13"
    windows.write(cuda + r"\version.json", '\ufeff{\r\n "cuda" : {"name" : "CUDA SDK", "version" : "13.0.1"}}')
    windows.write(cuda + r"\bin\x64\cudart64_13.dll")
    windows.write(cudnn + r"\bin\13.0\x64\cudnn64_9.dll")
    windows.write(cudnn + r"\bin\13.0\x64\cudnn_graph64_9.dll")
    windows.write(cudnn + r"\include\13.0\cudnn_version.h", cudnn_header(9, 13, 1))
    windows.env["PATH"] = rf'"{cuda}\bin\x64\";;'
    snapshot = windows.snapshot()
    assert [(each.version, each.on_path) for each in snapshot.toolkits] == [("13.0", True), ("10.1", False)]
    libraries = ["cudnn64_9.dll", "cudnn_graph64_9.dll"]
    assert Cudnn(cudnn + r"\bin\13.0\x64", "9.13.1", False, libraries) in snapshot.cudnn


def test_card_without_a_driver_keeps_its_vendor(windows):
    windows.remove(WINDOWS_SMI)
    windows.tool(POWERSHELL, cim_listing(("3D-Videocontroller", "VEN_10DE&DEV_1F91")))
    assert windows.snapshot().gpus == [Gpu("nvidia", "PCI device 10de:1f91")]


def test_conda_in_the_home_folder(windows):
    conda = r"C:\Users\Ana Silva\miniconda3\envs\tf"
    windows.write(conda + r"\Library\bin\cudart64_110.dll")
    windows.write(conda + r"\Library\bin\cudnn64_8.dll")
    for package in ("cudatoolkit-11.2.2-h933977f_10", "cudnn-8.1.0.77-h3e0f4f4_0"):
        windows.write(rf"{conda}\conda-meta\{package}.json")
    windows.env["PATH"] = conda + r"\Library\bin"
    snapshot = windows.snapshot()
    library = r"%USERPROFILE%\miniconda3\envs\tf\Library"
    assert (snapshot.toolkits[0].path, snapshot.toolkits[0].version) == (library, "11.2")
    assert snapshot.cudnn[0] == Cudnn(library + r"\bin", "8.1.0", True, ["cudnn64_8.dll"])
    assert "Silva" not in repr(snapshot)
