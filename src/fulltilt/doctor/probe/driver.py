"""NVIDIA's driver: what it says of itself, and what its files say when it cannot."""

import re
from dataclasses import dataclass, field, replace

from fulltilt.doctor.probe.loader import Loader
from fulltilt.doctor.probe.machine import Machine, first_match
from fulltilt.doctor.snapshot import Driver, Gpu, System

_VERSION = r"(\d{3,}\.\d+(?:\.\d+)?)"


@dataclass(frozen=True)
class DriverAnswer:
    version: str | None = None
    cuda: str | None = None
    cards: list[Gpu] = field(default_factory=list)
    uuids: list[str] = field(default_factory=list)  # of the cards; never saved
    error: str | None = None
    fabric_states: list[str] = field(default_factory=list)


def ask_driver(machine: Machine) -> DriverAnswer:
    """Through NVML, and failing that through nvidia-smi."""
    if machine.system == "Darwin":
        return DriverAnswer()
    told, ran = machine.ask("nvml")
    cards = told.get("cards", [])
    answer = DriverAnswer(
        told.get("version"),
        told.get("cuda"),
        [Gpu("nvidia", card["name"], card["capability"]) for card in cards],
        [card["uuid"] or "" for card in cards],
        told.get("error"),
        [card["fabric"] for card in cards if card.get("fabric")],
    )
    if ran.status is None:  # nvidia-smi would hang as well
        return replace(answer, error=f"The driver did not answer within {machine.tool_seconds:g} seconds.")
    return answer if answer.cards else _ask_nvidia_smi(machine, answer)


def describe_driver(machine: Machine, system: System, loader: Loader, answer: DriverAnswer) -> Driver | None:
    if machine.system != "Linux":
        installed = answer.version or answer.error or loader.find(r"nvcuda\.dll")
        return Driver(answer.version, error=answer.error, cuda=answer.cuda) if installed else None

    def real_files(pattern: str) -> list[str]:
        return [path for path in map(machine.real, loader.find(pattern)) if "/stubs/" not in path]

    cuda_libraries = real_files(r"libcuda\.so\.1")
    libraries = [path for path in (*real_files(r"libnvidia-ml\.so\.1"), *cuda_libraries) if "/compat" not in path]
    module = None if system.wsl else _kernel_module(machine)
    if not answer.version:
        # A container sees the host's kernel module even when it was given no card.
        if system.container and not machine.names("/dev", "nvidiactl|dxg|nvmap"):
            return None
        if not libraries and (system.container or not module):
            return None
    on_disk = next(filter(None, map(_version_in_name, libraries)), None)
    # NVML gives the module's version, which a failed upgrade can leave apart from that of the libraries.
    version = answer.version or (on_disk if module else None)
    compat = [path for path in cuda_libraries[:1] if "/compat" in path]
    strays = real_files(rf"lib(cuda|nvidia-ml)\.so\.{_VERSION}") if system.wsl else []
    return Driver(
        version,
        module,
        answer.error,
        answer.cuda,
        linux_libraries_in_wsl=[
            path for path in dict.fromkeys(strays) if not path.startswith("/usr/lib/wsl/") and "/compat" not in path
        ],
        compat_libraries=_version_in_name(compat[0]) if compat else None,
    )


def versions_in_banner(banner: str) -> tuple[str | None, str | None]:
    """The driver's and its CUDA's. The number after NVIDIA-SMI is the tool's own, which differs in WSL."""
    return (
        first_match(rf"(?:Driver|KMD) Version *: *{_VERSION}", banner),
        first_match(r"CUDA (?:UMD )?Version *: *(\d+\.\d+)", banner),
    )


def cards_in_query(output: str) -> list[tuple[Gpu, str]]:
    """Each with its UUID, from the columns uuid, name and perhaps compute_cap."""
    rows = re.findall(r"^(GPU-[\w-]+), (.+?)(?:, (?:(\d+\.\d+)|\[.*\]|N/A))? *$", output, re.MULTILINE)
    return [(Gpu("nvidia", name, capability or None), uuid) for uuid, name, capability in rows]


def _ask_nvidia_smi(machine: Machine, nvml: DriverAnswer) -> DriverAnswer:
    folders = [machine.join(folder, "NVIDIA Corporation/NVSMI") for folder in machine.program_files()]
    tools = machine.programs("nvidia-smi", *folders, machine.system32() if machine.is_windows else "/usr/lib/wsl/lib")
    if not tools:
        return nvml
    banner = machine.run(tools[0])
    version, cuda = versions_in_banner(banner.output)
    if not version:
        return replace(nvml, error=banner.output.strip().partition("\n")[0] or nvml.error or "nvidia-smi said nothing.")
    for columns in ("uuid,name,compute_cap", "uuid,name"):  # older drivers refuse compute_cap
        if cards := cards_in_query(machine.run(tools[0], f"--query-gpu={columns}", "--format=csv,noheader").output):
            break
    return DriverAnswer(version, cuda, [card for card, _ in cards], [uuid for _, uuid in cards])


def _kernel_module(machine: Machine) -> str | None:
    return first_match(_VERSION, machine.read("/sys/module/nvidia/version")) or first_match(
        rf"^NVRM version:.*? {_VERSION} ", machine.read("/proc/driver/nvidia/version")
    )


def _version_in_name(path: str) -> str | None:
    return first_match(rf"\.so\.{_VERSION}$", path)
