"""A snapshot, with the facts that many rules draw from it."""

import re
from collections.abc import Iterator
from itertools import takewhile

from fulltilt.doctor.frameworks import Framework, find_frameworks
from fulltilt.doctor.plain_text import printable
from fulltilt.doctor.shell import Shell
from fulltilt.doctor.snapshot import Driver, Gpu, Jetson, Snapshot
from fulltilt.doctor.tables import TABLES
from fulltilt.doctor.versions import Version


class Machine:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot = printable(snapshot)
        self.os = snapshot.os
        self.is_windows = self.os.system == "Windows" and not self.os.wsl
        self.is_mac = self.os.system == "Darwin"
        self.has_windows_driver = self.is_windows or self.os.wsl
        self.shell = Shell(self.is_windows)
        self.python = Version(snapshot.python).release

        self.cards = self.gpus_of("nvidia")
        self.visible_cards = _visible(self.cards, snapshot.env.get("CUDA_VISIBLE_DEVICES", ""))
        self.capabilities = [found for card in self.visible_cards if (found := Version(card.compute_capability))]
        self.driver = snapshot.driver or Driver()
        self.driver_version = Version(self.driver.version)
        self.card_works = bool(self.cards and self.driver.version) and not self.is_mac

        self.is_jetson = bool(self.cards) and all(map(self._is_a_jetsons, self.cards))
        l4t = Version((snapshot.jetson or Jetson()).l4t)
        self.jetpack = TABLES.jetson.jetpack(l4t, Version(self.driver.cuda)) if self.is_jetson else None

        self.packages = {re.sub(r"[-_.]+", "-", name).lower(): found for name, found in snapshot.packages.items()}
        self.frameworks = find_frameworks(self.packages, self.os)
        self.cuda_frameworks = [framework for framework in self.frameworks if framework.uses_cuda]
        self.compiling_toolkit = next((t for t in snapshot.toolkits if t.on_path and t.has_nvcc is not False), None)

    def _is_a_jetsons(self, card: Gpu) -> bool:
        """A board with a card plugged in is judged as any other machine."""
        if "(nvgpu)" in (card.name or "") or TABLES.jetson.board(Version(card.compute_capability)):
            return True
        return self.snapshot.jetson is not None and not card.compute_capability

    def gpus_of(self, vendor: str) -> list[Gpu]:
        return [gpu for gpu in self.snapshot.gpus if gpu.vendor.lower() == vendor]

    def framework(self, kind: str) -> Framework | None:
        return next((framework for framework in self.frameworks if framework.kind == kind), None)

    def driver_floor(self, cuda: Version) -> Version:
        return TABLES.driver_floor(cuda, windows=self.has_windows_driver)

    def driver_runs(self, cuda: Version) -> bool:
        """True also where either is unknown."""
        if self.is_jetson:  # its driver's numbers are not those of the tables
            return not self.driver_cuda().is_below(Version(str(cuda.major)))
        in_effect = max(self.driver_version, Version(self.driver.compat_libraries))
        return not in_effect.is_below(self.driver_floor(cuda))

    def driver_cuda(self) -> Version:
        if self.is_jetson:
            return Version(self.driver.cuda) or (self.jetpack.cuda if self.jetpack else Version())
        return Version(self.driver.cuda) or TABLES.cuda_of_driver(self.driver_version, windows=self.has_windows_driver)

    def last_cudas(self) -> list[Version]:
        """The last CUDA for each card that newer ones have dropped."""
        return [row.last_cuda for capability in self.capabilities if (row := TABLES.retired(capability))]

    def last_driver(self) -> Version:
        """The newest branch that drives every card. Empty if none has been dropped."""
        rows = map(TABLES.retired, self.capabilities)
        return min((row.last_driver for row in rows if row), default=Version())

    def nvidia_wheels(self) -> Iterator[tuple[str, str, int | None]]:
        """Each one's name, its component, and the CUDA major in its suffix. From CUDA 13 most have no suffix."""
        for name in self.packages:
            if match := re.fullmatch(r"nvidia-([a-z0-9-]+?)(?:-cu([0-9]{2}))?", name):
                yield name, match[1], int(match[2]) if match[2] else None

    def wheels_left_behind(self, kind: str, cuda: Version) -> list[str]:
        """If that framework moves to this CUDA. They would share files with the new ones."""
        needed = {None, cuda.major, *(other.cuda.major for other in self.cuda_frameworks if other.kind != kind)}
        return [name for name, _, major in self.nvidia_wheels() if major not in needed]


def _visible(cards: list[Gpu], selection: str) -> list[Gpu]:
    """The list ends at its first invalid entry. Where it picks no card, all count: that is a fault of its own."""
    by_number = {str(number): card for number, card in enumerate(cards)}
    entries = takewhile(by_number.__contains__, map(str.strip, selection.split(",")))
    return [by_number[entry] for entry in entries] or cards


def name_of(gpu: Gpu) -> str:
    return gpu.name or f"{gpu.vendor.upper()} GPU"
