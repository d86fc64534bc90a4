"""Snapshots for doctor's tests, as the JSON that a user would send."""

import msgspec

from fulltilt.doctor.rules import diagnose
from fulltilt.doctor.snapshot import Snapshot

LINUX, WINDOWS, MAC = ({"system": name} for name in ("Linux", "Windows", "Darwin"))
WSL, CONTAINER = LINUX | {"wsl": True}, LINUX | {"container": True}
UP_TO_HOPPER = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]
FROM_TURING = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
TORCH = {"version": "2.5.1+cu124", "cuda": "12.4", "cudnn": "9.1.0", "archs": UP_TO_HOPPER}
CPU_TORCH = {"version": "2.5.1+cpu"}
RADEON = {"vendor": "amd", "name": "Radeon RX 6700 XT"}
CUDA_10_1 = r"C:\Program Files\NVIDIA GPU Computing Toolkit\CUDA\v10.1"


def card(capability="8.6", **more):
    return {"vendor": "nvidia", "name": "Some card", "compute_capability": capability, **more}


def driver(version, **more):
    return {"version": version, **more}


def toolkit(version, on_path=True, **more):
    return {"path": f"/usr/local/cuda-{version}", "version": version, "on_path": on_path, **more}


def cudnn(version, on_path=True, **more):
    return {"path": f"/opt/cudnn-{version}/lib", "version": version, "on_path": on_path, **more}


def set_up(packages=None, **changes):
    """A healthy Linux machine with torch, unless changed. A package may be given as its version alone."""
    packages = {"torch": TORCH} if packages is None else packages
    packages = {name: {"version": found} if isinstance(found, str) else found for name, found in packages.items()}
    healthy = {"format": 1, "os": LINUX, "python": "3.11.9", "gpus": [card()], "driver": driver("550.54.14")}
    return healthy | {"packages": packages} | changes


def tensorflow_2_3_on_windows(**changes):
    healthy = {
        "os": WINDOWS,
        "python": "3.8.5",
        "gpus": [card("7.5")],
        "driver": driver("451.67"),
        "toolkits": [toolkit("10.1", path=CUDA_10_1)],
        "cudnn": [cudnn("7.6.5", path=CUDA_10_1 + r"\bin")],
        "host_compiler": {"name": "msvc", "version": "19.27.29111"},
        "visual_studio": [{"version": "2019", "cuda_integration": ["10.1"]}],
    }
    return set_up({"tensorflow": "2.3.0"}, **healthy | changes)


def findings_of(snapshot):
    return {finding.code: finding for finding in diagnose(msgspec.convert(snapshot, Snapshot))}


def faults_of(snapshot):
    return sorted(code for code, finding in findings_of(snapshot).items() if finding.severity != "info")
