"""Which graphics and compute cards are plugged in, whether or not they have a driver."""

import ctypes
import re
import sys
from dataclasses import dataclass
from pathlib import Path

NVIDIA, AMD, INTEL = 0x10DE, 0x1002, 0x8086

# AMD numbers its discrete and compute cards in this range, and the graphics inside its CPUs outside it: see vendor
# 1002 in pci.ids, and libdrm's amdgpu.ids.
_AMD_DISCRETE = range(0x6600, 0x7800)
_STRIX_HALO = 0x1586  # inside the CPU, but made for computing


@dataclass(frozen=True)
class PciCard:
    vendor: int
    device: int
    address: str = ""
    kernel_driver: str | None = None

    @property
    def is_for_computing(self) -> bool:
        return self.vendor == NVIDIA or (
            self.vendor == AMD and (self.device in _AMD_DISCRETE or self.device == _STRIX_HALO)
        )


def has_gpu(root: Path = Path("/")) -> bool:
    """Whether there is an NVIDIA card, or a discrete AMD one. It starts no process and loads no driver."""
    if sys.platform == "win32":
        return any(card.is_for_computing for card in _windows_cards())
    # WSL and Jetson have no card on the PCI bus.
    signs = ("usr/lib/wsl/lib/libcuda.so.1", "etc/nv_tegra_release", "dev/nvidia0")
    try:
        return any(card.is_for_computing for card in linux_cards(root)) or any((root / sign).exists() for sign in signs)
    except OSError:
        return False


def linux_cards(root: Path) -> list[PciCard]:
    cards = []
    for folder in sorted(root.glob("sys/bus/pci/devices/*")):
        try:
            kind, vendor = _number(folder / "class") >> 16, _number(folder / "vendor")
            if kind == 0x03 or (kind == 0x12 and vendor == AMD):  # a display, or an Instinct accelerator
                driver = (folder / "driver").readlink().name if (folder / "driver").is_symlink() else None
                cards.append(PciCard(vendor, _number(folder / "device"), folder.name, driver))
        except (OSError, ValueError):
            continue
    return cards


def card_of_windows_id(identifier: str) -> PciCard | None:
    found = re.match(r"PCI\\VEN_([0-9A-F]{4})&DEV_([0-9A-F]{4})", identifier, re.IGNORECASE)
    return PciCard(int(found[1], 16), int(found[2], 16)) if found else None


def _number(file: Path) -> int:
    return int(file.read_bytes(), 16)


if sys.platform == "win32":
    import winreg

    def _windows_cards() -> list[PciCard]:
        # The registry alone would also list cards that were taken out long ago.
        present_on_bus = 0x101
        listing = ctypes.create_unicode_buffer(1 << 17)
        if ctypes.WinDLL("cfgmgr32").CM_Get_Device_ID_ListW("PCI", listing, len(listing), present_on_bus):
            return []
        identifiers = "".join(listing[:]).rstrip("\0").split("\0")
        return [card for each in identifiers if (card := card_of_windows_id(each)) and _is_display(each)]

    def _is_display(identifier: str) -> bool:
        try:
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, rf"SYSTEM\CurrentControlSet\Enum\{identifier}") as key:
                return any("CC_03" in each for each in winreg.QueryValueEx(key, "CompatibleIDs")[0])
        except OSError:
            return False
