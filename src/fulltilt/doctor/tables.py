"""The version tables in tables.toml, and the questions that they answer."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fulltilt.doctor.versions import Version

Range = tuple[Version, Version]


@dataclass(frozen=True)
class Links:
    torch_wheels: str
    driver: str
    toolkit: str
    cudnn: str
    fabric_manager: str
    jetpack: str
    jetson_torch: str
    jetson_tensorflow: str


@dataclass(frozen=True)
class Drivers:
    linux: Version
    windows: Version

    def on(self, windows: bool) -> Version:
        return self.windows if windows else self.linux


@dataclass(frozen=True)
class RetiredCards:
    capability: Range
    last_cuda: Version
    last_driver: Version


@dataclass(frozen=True)
class Cards:
    retired: list[RetiredCards]


@dataclass(frozen=True)
class JetsonBoard:
    name: str
    chip: str
    capability: Version
    ordinary_torch_from: Version | None = None


@dataclass(frozen=True)
class Jetpack:
    version: Version
    l4t: Range
    cuda: Version
    python: Version


@dataclass(frozen=True)
class Jetsons:
    shares_kernels_from: Version
    boards: list[JetsonBoard]
    jetpacks: list[Jetpack]

    def board(self, capability: Version) -> JetsonBoard | None:
        return next((row for row in self.boards if row.capability == capability.release), None)

    def jetpack(self, l4t: Version, cuda: Version) -> Jetpack | None:
        if l4t:
            return next((row for row in self.jetpacks if l4t.is_within(*row.l4t)), None)
        return next((row for row in self.jetpacks if row.cuda.major == cuda.major), None)


@dataclass(frozen=True)
class CompilerLimit:
    cuda: Range
    newest: Version


@dataclass(frozen=True)
class StudioLayout:
    folder: str
    customizations: str


@dataclass(frozen=True)
class TensorflowBuild:
    releases: Range
    python: Range
    cuda: Version
    cudnn: Version
    windows_cudnn: Version | None = None
    no_cusolver_10_in: Range | None = None


@dataclass(frozen=True)
class Tensorflow:
    last_on_windows: Version
    first_with_cuda_extra: Version
    libraries: list[str]
    builds: list[TensorflowBuild]

    def build(self, version: Version) -> TensorflowBuild | None:
        return next((row for row in self.builds if len(version) > 1 and version.is_within(*row.releases)), None)


@dataclass(frozen=True)
class TorchRelease:
    version: Version
    python: Range
    default: str
    cudnn: dict[str, Version]
    rocm: Version = field(default_factory=Version)
    torchvision: Version = field(default_factory=Version)
    oldest_card: Version = field(default_factory=Version)


@dataclass(frozen=True)
class Torch:
    capabilities: dict[str, Range]
    older_torchvision: dict[str, Version]
    first_unpinned_torchvision: Version
    releases: list[TorchRelease]

    def release(self, version: Version) -> TorchRelease | None:
        return next((row for row in self.releases if row.version == version.release), None)

    def torchvision_of(self, version: Version) -> Version:
        row = self.release(version)
        return row.torchvision if row else self.older_torchvision.get(str(version.release), Version())


@dataclass(frozen=True)
class JaxPlugin:
    cuda: Version
    cudnn: Version
    oldest_card: Version
    since: Version


@dataclass(frozen=True)
class Jax:
    newest: Version
    plugins: list[JaxPlugin]
    oldest_python: dict[str, Version]


@dataclass(frozen=True)
class Tables:
    links: Links
    family_drivers: dict[int, Drivers]
    release_drivers: dict[str, Drivers]
    cards: Cards
    jetson: Jetsons
    compilers: dict[str, list[CompilerLimit]]
    visual_studio: dict[str, StudioLayout]
    cudnn_parts: dict[int, list[str]]
    tensorflow: Tensorflow
    torch: Torch
    jax: Jax

    def driver_floor(self, cuda: Version, *, windows: bool) -> Version:
        """The family's, except that a release always runs on the driver that it came with."""
        rows = self.family_drivers.get(cuda.major), self.release_drivers.get(str(cuda.release))
        return min((row.on(windows) for row in rows if row), default=Version())

    def cuda_of_driver(self, driver: Version, *, windows: bool) -> Version:
        """The figure that nvidia-smi shows."""
        rows = self.release_drivers.items()
        return max((Version(cuda) for cuda, row in rows if driver.major >= row.on(windows).major), default=Version())

    def retired(self, capability: Version) -> RetiredCards | None:
        return next((row for row in self.cards.retired if capability.is_within(*row.capability)), None)

    def newest_compiler(self, name: str, cuda: Version) -> Version:
        """Where a version such as 11.4 fits two rows, the more lenient."""
        limits = [row.newest for row in self.compilers.get(name, []) if len(cuda) > 1 and cuda.is_within(*row.cuda)]
        return max(limits, default=Version())


TABLES = msgspec.convert(
    tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")),
    Tables,
    str_keys=True,
    dec_hook=lambda kind, text: kind(text),
)
