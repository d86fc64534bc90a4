"""NVSwitches, and Fabric Manager, the service that sets them up."""

from fulltilt.doctor.probe.driver import DriverAnswer
from fulltilt.doctor.probe.machine import Machine, first_match
from fulltilt.doctor.snapshot import Fabric, System

_PROGRAM = "nv-fabricmanager"
_PROCESS_NAME = _PROGRAM[:15]  # the kernel keeps no more of it
_SWITCH_IDS = {("0x10de", device) for device in ("0x1ac2", "0x1af1", "0x22a3")}  # for Volta, Ampere and Hopper


def describe_fabric(machine: Machine, system: System, answer: DriverAnswer) -> Fabric | None:
    if system.system != "Linux" or system.wsl or not answer.version:
        return None
    switches, programs = _count_switches(machine), machine.programs(_PROGRAM, "/usr/bin")
    if not (switches or programs or answer.fabric_states):
        return None
    if system.container:  # the one that counts is the host's, which is out of sight
        return Fabric(switches, card_states=answer.fabric_states)
    banner = machine.run(programs[0], "--version").output if programs else ""
    version = first_match(r"(?i)version\D{0,8}(\d{3,}(?:\.\d+){1,2})", banner)
    return Fabric(switches, version or ("unknown" if programs else None), _is_running(machine), answer.fabric_states)


def _count_switches(machine: Machine) -> int:
    """Those of Blackwell systems are in neither place."""
    on_bus = sum(
        tuple(machine.read(f"{device}/{name}").strip() for name in ("vendor", "device")) in _SWITCH_IDS
        for device in machine.glob("/sys/bus/pci/devices", "*")
    )
    return len(machine.names("/proc/driver/nvidia-nvswitch/devices")) or on_bus


def _is_running(machine: Machine) -> bool | None:
    if not machine.read("/proc/1/comm"):  # other users' processes are hidden
        return None
    return any(machine.read(f"/proc/{pid}/comm").strip() == _PROCESS_NAME for pid in machine.names("/proc", r"\d+"))
