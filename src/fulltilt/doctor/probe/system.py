"""The operating system and the CPU."""

import contextlib
import platform

import psutil

from fulltilt.doctor.probe.machine import Machine, first_match
from fulltilt.doctor.snapshot import Cpu, System
from fulltilt.hardware.cgroup import cpu_quota
from fulltilt.hardware.cores import available_cores
from fulltilt.hardware.processor import processor_name

_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv", "/.singularity.d")
_CONTAINER_VARIABLES = ("container", "KUBERNETES_SERVICE_HOST", "APPTAINER_CONTAINER", "SINGULARITY_CONTAINER")
_SECURE_BOOT = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"


def describe_system(machine: Machine) -> System:
    if machine.system != "Linux":
        release = platform.win32_ver()[1] if machine.is_windows else platform.mac_ver()[0]
        return System(machine.system, machine=machine.architecture, release=release or None)
    os_release = machine.read("/etc/os-release") or machine.read("/usr/lib/os-release")
    secure_boot = machine.read(_SECURE_BOOT)
    return System(
        "Linux",
        wsl="microsoft" in machine.read("/proc/sys/kernel/osrelease").lower() or machine.exists("/dev/dxg"),
        container=_is_container(machine),
        machine=machine.architecture,
        distribution=first_match(r"""^ID=["']?([\w.-]+)""", os_release),
        release=first_match(r"""^VERSION_ID=["']?([\w.-]+)""", os_release),
        secure_boot=secure_boot.endswith("\x01") if secure_boot else None,
    )


def describe_cpu() -> Cpu | None:
    with contextlib.suppress(OSError, ValueError, LookupError, psutil.Error):  # a sandbox may have no /proc
        cores = psutil.cpu_count(logical=False) or psutil.cpu_count()
        return Cpu(processor_name(), cores, available_cores(), cpu_quota(), psutil.virtual_memory().total)
    return None


def _is_container(machine: Machine) -> bool:
    return (
        any(map(machine.exists, _CONTAINER_FILES))
        or any(name in machine.env for name in _CONTAINER_VARIABLES)
        or machine.read("/run/systemd/container").strip() not in ("", "wsl")
        or first_match(r"(/docker[/-]|kubepods|/lxc[/.]|libpod)", machine.read("/proc/1/cgroup")) is not None
    )
