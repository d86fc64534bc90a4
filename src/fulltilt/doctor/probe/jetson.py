"""A Jetson board. Its GPU is not on the PCI bus, and before JetPack 6 it has neither NVML nor nvidia-smi."""

import re
from dataclasses import replace

from fulltilt.doctor.probe.driver import DriverAnswer
from fulltilt.doctor.probe.machine import Machine
from fulltilt.doctor.snapshot import Gpu, Jetson
from fulltilt.doctor.tables import TABLES, JetsonBoard
from fulltilt.doctor.versions import Version

_MEMORY_DEVICE = "/dev/nvmap"


def describe_jetson(machine: Machine) -> Jetson | None:
    release = re.match(r"# R(\d+) .*?REVISION: (\d+(?:\.\d+)*)", machine.read("/etc/nv_tegra_release"))
    # A plain container sees nothing of the board but the kernel's name.
    if not (release or _board_in_device_tree(machine) or "-tegra" in machine.read("/proc/sys/kernel/osrelease")):
        return None
    return Jetson(
        model=machine.read("/proc/device-tree/model").strip("\0\n") or None,
        l4t=f"{release[1]}.{release[2]}" if release else None,
        may_open_gpu=machine.may_read(_MEMORY_DEVICE) if machine.exists(_MEMORY_DEVICE) else None,
    )


def with_jetsons_gpu(machine: Machine, jetson: Jetson, nvml: DriverAnswer) -> DriverAnswer:
    """Fills in what NVML did not tell."""
    if nvml.cuda and nvml.cards and all(card.compute_capability for card in nvml.cards):
        return nvml
    told, _ = machine.ask("libcuda")
    board = TABLES.jetson.board(Version(told.get("capability"))) or _board_in_device_tree(machine)
    capability = told.get("capability") or (str(board.capability) if board else None)
    first, *others = nvml.cards or [Gpu("nvidia", f"Jetson {board.name}" if board else "Jetson's GPU")]
    answer = replace(nvml, cards=[replace(first, compute_capability=first.compute_capability or capability), *others])
    if not told.get("cuda"):
        return answer
    # The driver is a part of L4T, and has no number of its own there.
    return replace(answer, version=nvml.version or jetson.l4t or "JetPack", cuda=told["cuda"], error=told.get("error"))


def _board_in_device_tree(machine: Machine) -> JetsonBoard | None:
    compatible = machine.read("/proc/device-tree/compatible").split("\0")
    return next((board for board in TABLES.jetson.boards if f"nvidia,{board.chip}" in compatible), None)
