"""The report, for a terminal and as JSON."""

import textwrap
from collections import Counter

from rich.console import Console
from rich.text import Text

from fulltilt.doctor.finding import COMMAND_INDENT, Finding
from fulltilt.doctor.instruction_sets import OFF, SWITCH, instruction_set_in_use, wanted_instruction_set
from fulltilt.doctor.machine import Machine, name_of
from fulltilt.doctor.needs import Needs
from fulltilt.doctor.snapshot import Cpu, Cudnn, Fabric, Gpu, Jetson, Package, Snapshot, Toolkit
from fulltilt.json_files import as_json

FORMAT_VERSION = 1

_WIDEST = 110
_NEEDS_INDENT = len("1. NVIDIA driver  ")
_COLOURS = {"error": "bold red", "warning": "bold yellow", "info": "bold green"}


def report_as_json(findings: list[Finding], **more: object) -> str:
    rows = [{key: getattr(finding, key) for key in ("code", "severity", "message", "fix")} for finding in findings]
    return as_json({"format": FORMAT_VERSION, "findings": rows, **more})


def print_report(snapshot: Snapshot, findings: list[Finding]) -> None:
    page = _Page()
    rows = _summary(Machine(snapshot))
    width = max(map(len, rows)) + 2
    for title, values in rows.items():
        for index, value in enumerate(values):
            page.paragraph(value, lead=("" if index else title).ljust(width))
    page.findings(findings)


def print_needs(needs: Needs) -> None:
    page = _Page()
    if needs.needs:
        page.line(Text(f"To use an NVIDIA GPU, {needs.release} needs, in this order:\n"))
    for number, need in enumerate(needs.needs, 1):
        page.paragraph(need.version, lead=f"{number}. {need.component}".ljust(_NEEDS_INDENT))
        page.steps(need.how, indent=_NEEDS_INDENT)
    page.findings(needs.findings)


class _Page:
    """Everything is printed as Text, so that nothing in a snapshot is taken for markup."""

    def __init__(self) -> None:
        self._console = Console(highlight=False, soft_wrap=True)
        self._width = max(40, min(self._console.width, _WIDEST))

    def line(self, text: Text) -> None:
        self._console.print(text)

    def paragraph(self, text: str, lead: str) -> None:
        lines = textwrap.wrap(text, self._width - len(lead), break_long_words=False, break_on_hyphens=False)
        self.line(Text.assemble((lead, "bold"), ("\n" + " " * len(lead)).join(lines)))

    def steps(self, fix: str, indent: int, lead: str = "") -> None:
        for index, step in enumerate(fix.splitlines()):
            if step.startswith(COMMAND_INDENT):  # never wrapped, so that it can be pasted
                self.line(Text(" " * indent + step, "cyan"))
            else:
                self.paragraph(step, lead=("" if index else lead).rjust(indent))

    def findings(self, findings: list[Finding]) -> None:
        for finding in findings:
            self.line(Text.assemble("\n", (finding.severity, _COLOURS[finding.severity]), (f" {finding.code}", "bold")))
            self.paragraph(finding.message, lead="  ")
            if finding.severity == "info":
                self.steps(finding.fix, indent=2)
            else:
                self.steps(finding.fix, indent=7, lead="Fix: ")


def _summary(machine: Machine) -> dict[str, list[str]]:
    snapshot, system, compiler = machine.snapshot, machine.os, machine.snapshot.host_compiler
    kind = _joined(" ", "macOS" if machine.is_mac else system.system, system.distribution, system.release)
    gpus = Counter(map(_gpu, snapshot.gpus))
    shown = {framework.name for framework in machine.frameworks} | {"torchvision", "jax", "pyopencl"}
    rows = {
        "System": [_joined(", ", kind, system.machine, "WSL" * system.wsl, "in a container" * system.container)],
        "Jetson": [_jetson(machine, snapshot.jetson)] if snapshot.jetson else [],
        "CPU": [_cpu(snapshot.cpu)] if snapshot.cpu else [],
        "CPU kernels": [_cpu_kernels(snapshot)] if snapshot.cpu_kernels else [],
        "GPU": [gpu if count == 1 else f"{count} x {gpu}" for gpu, count in gpus.items()] or ["none found"],
        "Driver": [_driver(machine)] if machine.cards or snapshot.driver else [],
        "NVSwitch": [_fabric(snapshot.fabric)] if snapshot.fabric else [],
        "CUDA toolkit": [_copy(toolkit) for toolkit in snapshot.toolkits],
        "cuDNN": [_copy(copy) for copy in snapshot.cudnn],
        "Compiler": [_joined(" ", compiler.name, compiler.version)] if compiler else [],
        "Visual Studio": [studio.version for studio in snapshot.visual_studio],
        "OpenCL": snapshot.opencl_platforms or [],
        "Python": [snapshot.python] if snapshot.python else [],
        "Packages": [_package(name, package) for name, package in machine.packages.items() if name in shown],
    }
    return {title: values for title, values in rows.items() if any(values)}


def _cpu(cpu: Cpu) -> str:
    is_limited = cpu.available_cores and cpu.available_cores != cpu.cores
    cores = cpu.cores and f"{cpu.cores} {'core' if cpu.cores == 1 else 'cores'}"
    memory = cpu.memory_bytes and f"{cpu.memory_bytes + 2**29 >> 30} GiB of memory"
    return _joined(", ", cpu.name, cores, is_limited and f"{cpu.available_cores} available", memory)


def _cpu_kernels(snapshot: Snapshot) -> str:
    wanted, in_use = wanted_instruction_set(snapshot), instruction_set_in_use(snapshot)
    if in_use:
        return _joined(", ", in_use, wanted and f"chosen by {SWITCH}")
    return f"turned off by {SWITCH}={OFF}" if wanted == OFF else "not in use"


def _jetson(machine: Machine, jetson: Jetson) -> str:
    jetpack = machine.jetpack and f"JetPack {machine.jetpack.version}"
    return _joined(", ", jetson.model, jetpack, jetson.l4t and f"L4T {jetson.l4t}")


def _fabric(fabric: Fabric) -> str:
    if not (fabric.switches or fabric.card_states or fabric.manager_running):  # cloud images install it everywhere
        return ""
    state = {True: "running", False: "not running", None: "out of sight"}[fabric.manager_running]
    manager = _joined(" ", "Fabric Manager", fabric.manager_version, state)
    return _joined(", ", fabric.switches and f"{fabric.switches} found", manager)


def _gpu(gpu: Gpu) -> str:
    return _joined(
        ", ", name_of(gpu), gpu.compute_capability and f"compute capability {gpu.compute_capability}", gpu.gfx
    )


def _driver(machine: Machine) -> str:
    if not machine.driver.version:
        return "not working" if machine.snapshot.driver else "none found"
    return _joined(", ", machine.driver.version, (cuda := machine.driver_cuda()) and f"for CUDA {cuda}")


def _copy(copy: Toolkit | Cudnn) -> str:
    return f"{copy.version or 'unknown version'} in {copy.path}" + ("" if copy.on_path else " (not on the path)")


def _package(name: str, package: Package) -> str:
    working = [device.device for device in package.trial.devices if device.error is None] if package.trial else []
    return _joined(
        ", ",
        _joined(" ", name, package.version),
        package.cuda and f"CUDA {package.cuda}",
        package.cudnn and f"cuDNN {package.cudnn}",
        working and f"ran on {' and '.join(working)}",
    )


def _joined(separator: str, *parts: object) -> str:
    return separator.join(str(part) for part in parts if part)
