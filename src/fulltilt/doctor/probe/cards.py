"""The graphics and compute cards of every vendor."""

from dataclasses import replace

from fulltilt.doctor.probe.machine import Machine, first_match, json_objects
from fulltilt.doctor.snapshot import Gpu, System
from fulltilt.hardware.gpus import AMD, INTEL, NVIDIA, PciCard, card_of_windows_id, linux_cards

_VENDORS = {NVIDIA: "nvidia", AMD: "amd", INTEL: "intel"}
# Servers' consoles (ASPEED, Matrox, Huawei) and the screens of virtual machines, none of which computes.
_CONSOLE_VENDORS = {0x1A03, 0x102B, 0x19E5, 0x1013, 0x1234, 0x1414, 0x15AD, 0x1AB8, 0x1AF4, 0x1B36, 0x1D0F, 0x80EE}
_PCI_NAMES = ("/usr/share/misc/pci.ids", "/usr/share/hwdata/pci.ids", "/usr/share/pci.ids")
# Win32_VideoController would miss a laptop's second card while it has no driver.
_CIM_QUERY = (
    "Get-CimInstance Win32_PnPEntity -Filter 'DeviceID LIKE ''PCI%''' | "
    "Where-Object { $_.CompatibleID -match 'CC_03' } | Select-Object Name,DeviceID | ConvertTo-Json"
)


def find_cards(machine: Machine, system: System, from_driver: list[Gpu]) -> list[Gpu]:
    """Where NVIDIA's driver lists cards, its list counts: a container sees all the host's on the bus."""
    if system.system == "Darwin":
        return cards_in_profile(machine.run("/usr/sbin/system_profiler", "-json", "SPDisplaysDataType").output)
    if machine.is_windows:
        on_bus = _ask_windows(machine, "powershell", machine.system32())
    elif system.wsl:
        on_bus = [] if from_driver else _ask_windows(machine, "powershell.exe", "/mnt/c/Windows/System32")
    else:
        on_bus = _linux_cards(machine)
    if any(card.kernel_driver == "nvidia" for card in on_bus):
        from_driver = [replace(card, kernel_driver="nvidia") for card in from_driver]
    return [*from_driver, *(card for card in on_bus if not (from_driver and card.vendor == "nvidia"))]


def cards_in_profile(output: str) -> list[Gpu]:
    cards = []
    for entry in json_objects(output, lambda whole: whole["SPDisplaysDataType"]):
        name = str(entry.get("sppci_model") or entry.get("_name") or "")
        words = f"{entry.get('spdisplays_vendor')} {name}".lower()
        vendor = next((vendor for vendor in ("nvidia", "amd", "intel", "apple") if vendor in words), "other")
        cards.append(Gpu(vendor, name or None))
    return cards


def cards_in_cim(output: str) -> list[Gpu]:
    cards = []
    for entry in json_objects(output):
        card = card_of_windows_id(str(entry.get("DeviceID")))
        if card and card.vendor not in _CONSOLE_VENDORS:
            name = str(entry.get("Name"))
            # Without its driver, a card has a name such as "3D Video Controller", in the user's language.
            is_named = card.vendor not in _VENDORS or first_match(r"(?i)(nvidia|geforce|amd|radeon|intel)", name)
            cards.append(_gpu(card, name if is_named else None))
    return cards


def name_in_pci_ids(listing: str, card: PciCard) -> str | None:
    devices = first_match(rf"^{card.vendor:04x}  .*\n((?:[\t#].*\n?)*)", listing)
    return first_match(rf"^\t{card.device:04x}  (.*\S)", devices or "")


def _ask_windows(machine: Machine, name: str, system32: str) -> list[Gpu]:
    for powershell in machine.programs(name, machine.join(system32, "WindowsPowerShell/v1.0")):
        return cards_in_cim(machine.run(powershell, "-NoProfile", "-NonInteractive", "-Command", _CIM_QUERY).output)
    return []


def _linux_cards(machine: Machine) -> list[Gpu]:
    cards = [card for card in linux_cards(machine.local("/")) if card.vendor not in _CONSOLE_VENDORS]
    listing = next(filter(None, map(machine.read, _PCI_NAMES)), "") if cards else ""
    targets = _amd_targets(machine)
    return [replace(_gpu(card, name_in_pci_ids(listing, card)), gfx=targets.get(card.device)) for card in cards]


def _gpu(card: PciCard, name: str | None) -> Gpu:
    name = name or f"PCI device {card.vendor:04x}:{card.device:04x}"
    return Gpu(_VENDORS.get(card.vendor, "other"), name, kernel_driver=card.kernel_driver)


def _amd_targets(machine: Machine) -> dict[int, str]:
    """By PCI device number. The kernel writes gfx90a as 90010."""
    targets = {}
    for node in map(machine.read, machine.glob("/sys/class/kfd/kfd/topology/nodes", "*/properties")):
        device = first_match(r"^device_id (\d+)", node)
        if device and (target := int(first_match(r"^gfx_target_version (\d+)", node) or 0)):
            targets[int(device)] = f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}"
    return targets
