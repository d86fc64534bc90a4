"""All that the rules know about a machine. docs/snapshots.md describes the format.

A section that is left out is absent from the machine. Versions are text, as their tools print them.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from fulltilt.errors import InputError
from fulltilt.json_files import as_json, read_record

FORMAT_VERSION = 1
UNKNOWN_FOLDER = "<its folder>"


@dataclass(frozen=True)
class System:
    system: str  # Linux, Windows or Darwin
    wsl: bool = False
    container: bool = False
    machine: str | None = None  # such as x86_64
    distribution: str | None = None  # on Linux, the ID in os-release
    release: str | None = None
    secure_boot: bool | None = None

    def __post_init__(self) -> None:
        # Or an edited "windows" would silently get Linux's rules.
        if (usual := self.system.strip().capitalize()) in ("Linux", "Windows", "Darwin"):
            object.__setattr__(self, "system", usual)


@dataclass(frozen=True)
class Cpu:
    name: str | None = None
    cores: int | None = None
    available_cores: int | None = None
    quota: float | None = None
    memory_bytes: int | None = None


@dataclass(frozen=True)
class Gpu:
    vendor: str  # nvidia, amd, intel, apple or other
    name: str | None = None
    compute_capability: str | None = None
    gfx: str | None = None  # AMD's target, such as gfx1100
    kernel_driver: str | None = None  # on Linux, the module that has the card, such as nouveau


@dataclass(frozen=True)
class Driver:
    """NVIDIA's."""

    version: str | None = None  # of its libraries
    kernel_module: str | None = None
    error: str | None = None
    cuda: str | None = None  # the newest that it supports, which nvidia-smi shows
    linux_libraries_in_wsl: list[str] = field(default_factory=list)  # from a Linux driver that must not be there
    compat_libraries: str | None = None  # the version of a cuda-compat package that the loader finds first


@dataclass(frozen=True)
class Fabric:
    """NVSwitches and their Fabric Manager. In a container the manager is out of sight, so its fields are None."""

    switches: int = 0
    manager_version: str | None = None  # None if it is not installed
    manager_running: bool | None = None  # None if that cannot be seen
    card_states: list[str] = field(default_factory=list)  # not started, in progress, completed or failed


@dataclass(frozen=True)
class Jetson:
    model: str | None = None
    l4t: str | None = None  # the release of its Linux, such as 36.4.3
    may_open_gpu: bool | None = None


@dataclass(frozen=True)
class CpuKernels:
    """Those of the examined environment's fulltilt."""

    instruction_sets: list[str] = field(default_factory=list)  # the fastest first; none if the kernels are missing
    build_error: str | None = None  # why the build left them out
    compiler_output: list[str] = field(default_factory=list)  # its last lines
    error: str | None = None  # why the extension does not load


@dataclass(frozen=True)
class Toolkit:
    """In the order in which they are found, so the first with `on_path` is the one in use."""

    path: str = UNKNOWN_FOLDER
    version: str | None = None
    on_path: bool = False  # its nvcc is on PATH, or the loader finds its runtime
    has_nvcc: bool | None = None
    libraries: list[str] | None = None  # the file names of its CUDA libraries, such as libcusolver.so.11
    newest_compiler: dict[str, str] = field(default_factory=dict)  # from host_config.h: {"gcc": "12", "msvc": "19.39"}
    runtime_on_path: bool | None = None  # the loader finds its runtime, which nvcc on PATH does not imply on Linux


@dataclass(frozen=True)
class Cudnn:
    """In the loader's order. A wheel's own copy is listed under `packages` instead."""

    path: str = UNKNOWN_FOLDER  # the folder of the library
    version: str | None = None  # only the major, where there is no header
    on_path: bool = False
    libraries: list[str] | None = None


@dataclass(frozen=True)
class Compiler:
    name: str  # gcc, clang or msvc
    version: str | None = None


@dataclass(frozen=True)
class VisualStudio:
    version: str  # the year
    cuda_integration: list[str] = field(default_factory=list)  # the CUDA versions whose MSBuild files it has
    path: str | None = None


@dataclass(frozen=True)
class DeviceTrial:
    device: str  # as the framework names it
    is_gpu: bool
    error: str | None = None  # None if a small computation gave the right answer


@dataclass(frozen=True)
class Trial:
    """Importing a framework in a process of its own, and computing on each device that it offers."""

    outcome: Literal["finished", "import-failed", "crashed", "timed-out"]
    error: str | None = None  # also why a finished one found no GPU, if it said
    devices: list[DeviceTrial] = field(default_factory=list)

    @property
    def everything_said(self) -> str:
        return " ".join(filter(None, [self.error, *(device.error for device in self.devices)]))


@dataclass(frozen=True)
class Package:
    version: str | None = None
    cuda: str | None = None
    cudnn: str | None = None
    rocm: str | None = None
    archs: list[str] | None = None  # sm_86, compute_120 or gfx1100
    trial: Trial | None = None


@dataclass(frozen=True)
class Snapshot:
    format: int
    os: System
    python: str | None = None
    cpu: Cpu | None = None
    gpus: list[Gpu] = field(default_factory=list)
    driver: Driver | None = None
    toolkits: list[Toolkit] = field(default_factory=list)
    cudnn: list[Cudnn] = field(default_factory=list)
    host_compiler: Compiler | None = None
    visual_studio: list[VisualStudio] = field(default_factory=list)
    opencl_platforms: list[str] | None = None  # None if that could not be asked
    env: dict[str, str] = field(default_factory=dict)
    packages: dict[str, Package] = field(default_factory=dict)  # by normalised name, NVIDIA's wheels included
    fabric: Fabric | None = None
    jetson: Jetson | None = None
    cpu_kernels: CpuKernels | None = None


def read_snapshot(path: Path) -> Snapshot:
    """A null counts as a value that was left out."""
    remedy = "Make it again with `fulltilt doctor --save`."
    stored = read_record(path, dict, name="snapshot", newest_format=FORMAT_VERSION, remedy=remedy)
    try:
        return msgspec.convert(_without_nulls(stored), Snapshot)
    except (msgspec.ValidationError, RecursionError, UnicodeError) as error:
        raise InputError(f"{path} is damaged, or is no snapshot ({error}). {remedy}") from None


def check_may_write(path: Path) -> None:
    """Only an empty file or an earlier snapshot is replaced."""
    if not path.parent.is_dir():
        raise InputError(f"{path} cannot be written, since there is no folder {path.parent}. Choose another place.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file, such as {path / 'snapshot.json'}.")
    if path.is_file() and path.stat().st_size:
        try:
            read_snapshot(path)
        except InputError:
            raise InputError(f"{path} exists and is no snapshot. Choose another name, or delete it first.") from None


def write_snapshot(snapshot: Snapshot, path: Path) -> None:
    try:
        path.write_text(as_json(snapshot) + "\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another place.") from None


def _without_nulls(stored: object) -> object:
    if isinstance(stored, dict):
        return {key: _without_nulls(value) for key, value in stored.items() if value is not None}
    return [_without_nulls(item) for item in stored if item is not None] if isinstance(stored, list) else stored
