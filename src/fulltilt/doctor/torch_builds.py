"""Choosing the build of torch that fits a machine's driver, cards and Python."""

from dataclasses import dataclass

from fulltilt.doctor.finding import commands, steps
from fulltilt.doctor.machine import Machine
from fulltilt.doctor.tables import TABLES, TorchRelease
from fulltilt.doctor.versions import Version, cuda_in_name, is_prerelease


@dataclass(frozen=True)
class TorchBuild:
    release: TorchRelease
    variant: str  # such as cu126

    @property
    def cuda(self) -> Version:
        return cuda_in_name(self.variant)

    def runs_on(self, capability: Version) -> bool:
        is_in_variant = capability.is_within(*TABLES.torch.capabilities[self.variant])
        return is_in_variant and not capability.is_below(self.release.oldest_card)


def fitting_build(machine: Machine, *, any_driver: bool = False) -> TorchBuild | None:
    """Of the installed release if it has one, since other packages may depend on that. Otherwise of the newest."""
    torch, toolkit = machine.framework("torch"), machine.compiling_toolkit
    builds = [
        TorchBuild(release, variant)
        for release in TABLES.torch.releases
        for variant in release.cudnn
        if not machine.python or machine.python.is_within(*release.python)
    ]

    def fits(build: TorchBuild) -> bool:
        if machine.is_jetson:
            return _runs_on_jetson(machine, build)
        return (any_driver or machine.driver_runs(build.cuda)) and all(map(build.runs_on, machine.capabilities))

    def merit(build: TorchBuild) -> tuple[bool, Version, bool, float]:
        is_installed_release = torch is not None and build.release.version == torch.version.release
        suits_nvcc = toolkit is not None and Version(toolkit.version).major == build.cuda.major
        # The newest CUDA that the driver knows in full, or else the one that is least ahead of it.
        newness = float(str(build.cuda)) * (-1 if machine.driver_cuda().is_below(build.cuda) else 1)
        return is_installed_release, build.release.version, suits_nvcc, newness

    return max(filter(fits, builds), key=merit, default=None)


def _runs_on_jetson(machine: Machine, build: TorchBuild) -> bool:
    board = next(filter(None, map(TABLES.jetson.board, machine.capabilities)), None)
    first = board.ordinary_torch_from if board else None
    return first is not None and first <= build.cuda <= machine.driver_cuda()


def switch_to(machine: Machine, build: TorchBuild) -> str:
    stale = machine.wheels_left_behind("torch", build.cuda)
    lead = "Replace it with" if machine.framework("torch") else "Install"
    return steps(
        f"{lead} torch {build.release.version} for CUDA {build.cuda}, which brings its own CUDA and cuDNN:",
        install_torch(machine, build.release.version, build.variant, also_remove=stale),
    )


def install_torch(machine: Machine, release: Version, variant: str, *, also_remove: list[str] | None = None) -> str:
    """It uninstalls first, since pip takes any build of the same version as good enough."""
    torch = machine.framework("torch")
    is_kept = torch and torch.version.release == release and len(torch.version) == 3
    version = str(torch.version) if torch and is_kept and not is_prerelease(torch.package.version) else f"{release}.*"
    companions = [name for name in ("torchvision", "torchaudio") if name in machine.packages]
    vision = TABLES.torch.torchvision_of(release)
    wanted = [f"{name}=={vision}.*" if name == "torchvision" and vision else name for name in companions]
    return commands(
        machine.shell.pip("uninstall -y", "torch", *companions, *also_remove or []) if torch else "",
        machine.shell.pip("install", f"torch=={version}" if release else "torch", *wanted, options=index_of(variant)),
    )


def index_of(variant: str) -> str:
    return f"--index-url {TABLES.links.torch_wheels}/{variant}"
