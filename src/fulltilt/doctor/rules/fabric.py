"""CUDA error 802: cards that are joined by NVSwitch wait for Fabric Manager, although nvidia-smi lists them."""

import re
from collections.abc import Iterator

from fulltilt.doctor.finding import Finding, commands, listed, steps
from fulltilt.doctor.machine import Machine
from fulltilt.doctor.snapshot import Fabric, Trial
from fulltilt.doctor.tables import TABLES
from fulltilt.doctor.versions import Version

_ERROR_802 = re.compile(r"error:? \(?802\b|system not yet initialized|system_?not_?ready", re.IGNORECASE)
_FIRST_WITH_SUBNET_MANAGER = Version("10.0")
_START = "sudo systemctl enable --now nvidia-fabricmanager"
_READ_LOG = "sudo journalctl -b -u nvidia-fabricmanager"


def got_error_802(trial: Trial | None) -> bool:
    return trial is not None and _ERROR_802.search(trial.everything_said) is not None


def fabric_not_ready(machine: Machine) -> Iterator[Finding]:
    fabric = machine.snapshot.fabric or Fabric()
    has_failed = any(got_error_802(package.trial) for package in machine.packages.values())
    if not has_failed and (any(found.ran_on_gpu for found in machine.frameworks) or not _looks_down(fabric)):
        return
    cause, fix = _cause_and_fix(machine, fabric)
    message = (
        f"CUDA {'stops' if has_failed else 'will stop'} with error 802, system not yet initialized. Cards that are "
        f"joined by NVSwitch can be used only once NVIDIA's Fabric Manager has set them up. {cause}"
    )
    where = ""
    if machine.os.container:
        where = "Nothing inside the container can fix this. Do the following on the host, then restart the container."
    subnet_manager = ""
    if any(capability >= _FIRST_WITH_SUBNET_MANAGER for capability in machine.capabilities):
        subnet_manager = "With Blackwell cards it also needs the package nvlsm and the kernel module ib_umad."
    owner = (
        "On a cluster, or in a virtual machine that has only some of the host's cards, send this to the administrator "
        f"or provider. NVIDIA's guide is at {TABLES.links.fabric_manager}"
    )
    yield Finding("fabric-not-ready", "error", message, steps(where, fix, subnet_manager, owner))


def _looks_down(fabric: Fabric) -> bool:
    """From Hopper on, the cards say so themselves. One that has not joined does not stop the others."""
    if fabric.card_states:
        return "completed" not in fabric.card_states
    return fabric.switches > 0 and fabric.manager_running is False


def _cause_and_fix(machine: Machine, fabric: Fabric) -> tuple[str, str]:
    installed, needed = Version(fabric.manager_version), machine.driver_version
    if fabric.manager_running:
        states = f" (state: {listed(fabric.card_states)})" if fabric.card_states else ""
        return f"It is running, but the cards are not ready{states}.", steps(
            "After a boot this can take a few minutes. If it lasts, read its log, and reboot:", commands(_READ_LOG)
        )
    if installed and needed and (*installed, 0)[:3] != (*needed, 0)[:3]:
        return f"It is version {installed}, and refuses to start with the driver {needed}.", _install(needed)
    if fabric.manager_running is None:
        return "Most likely it is not running, or is not of the driver's version.", steps(
            "See whether it runs:",
            commands("systemctl status nvidia-fabricmanager"),
            _install(needed, "If not, install"),
        )
    if fabric.manager_version is None:
        return "It is not installed.", _install(needed)
    return "It is installed, but not running.", steps(
        "Start it, now and at every boot:",
        commands(_START),
        "If it stops again, its log says why:",
        commands(_READ_LOG),
    )


def _install(driver: Version, lead: str = "Install") -> str:
    if not driver:
        return steps(f"{lead} the Fabric Manager of exactly the driver's version, and start it:", commands(_START))
    return steps(
        f"{lead} Fabric Manager {driver}, exactly the driver's version, and start it. On Ubuntu or Debian:",
        commands(f'sudo apt install "nvidia-fabricmanager-{driver.major}={driver}-*"', _START),
        f"Some repositories leave -{driver.major} out of the name, or spell it nvidia-fabric-manager. "
        "If that version is no longer offered, update the driver and Fabric Manager together, and reboot.",
    )


RULES = (fabric_not_ready,)
