"""Which frameworks a snapshot's packages amount to, and the CUDA that each was built for."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from fulltilt.doctor.snapshot import Package, System
from fulltilt.doctor.tables import TABLES
from fulltilt.doctor.versions import Version, cuda_in_name, cudnn_version

_TENSORFLOW_PACKAGES = (  # where several are installed, the first counts
    *("tensorflow-gpu", "tf-nightly-gpu", "tensorflow", "tf-nightly"),
    *("tensorflow-cpu", "tf-nightly-cpu", "tensorflow-intel", "tensorflow-rocm", "tensorflow-macos"),
)


@dataclass(frozen=True)
class Framework:
    kind: str  # torch, tensorflow, jax or cupy
    name: str  # of its package
    package: Package
    uses_cuda: bool
    cuda: Version = field(default_factory=Version)
    cudnn: Version = field(default_factory=Version)

    @property
    def version(self) -> Version:
        return Version(self.package.version)

    @property
    def uses_rocm(self) -> bool:
        return bool(self.package.rocm) or "rocm" in f"{self.name} {self.package.version}"

    @property
    def ran_on_gpu(self) -> bool:
        """Its trial offered GPUs, and each gave the right answer."""
        trial = self.package.trial
        gpus = [device for device in trial.devices if device.is_gpu] if trial and trial.outcome == "finished" else []
        return bool(gpus) and all(device.error is None for device in gpus)

    def __str__(self) -> str:
        return f"{self.name} {self.package.version or ''}".strip()


def find_frameworks(packages: dict[str, Package], system: System) -> list[Framework]:
    return [*_torch(packages), *_tensorflow(packages, system), *_jax(packages), *_cupy(packages)]


def is_past_windows_support(framework: Framework, system: System) -> bool:
    is_native = system.system == "Windows" and not system.wsl
    is_meant_for_gpu = framework.kind == "tensorflow" and not framework.name.endswith("-cpu")
    return is_native and is_meant_for_gpu and TABLES.tensorflow.last_on_windows.is_below(framework.version)


def _torch(packages: dict[str, Package]) -> Iterator[Framework]:
    if package := packages.get("torch"):
        cuda = Version(package.cuda) or cuda_in_name(package.version or "")
        yield Framework("torch", "torch", package, bool(package.cuda or cuda), cuda, cudnn_version(package.cudnn))


def _tensorflow(packages: dict[str, Package], system: System) -> Iterator[Framework]:
    name = next((name for name in _TENSORFLOW_PACKAGES if name in packages), None)
    if name is None:
        return
    package = packages[name]
    without_cuda = Framework("tensorflow", name, package, uses_cuda=False)
    is_gpu_package = name.endswith("-gpu") or (name in ("tensorflow", "tf-nightly") and without_cuda.version.major > 1)
    if system.system == "Darwin" or is_past_windows_support(without_cuda, system):
        yield without_cuda
    elif system.machine == "aarch64":  # only NVIDIA's builds have CUDA there, and they do not follow the table
        uses_cuda = bool(package.cuda) or "+nv" in (package.version or "")
        yield Framework("tensorflow", name, package, uses_cuda, Version(package.cuda), cudnn_version(package.cudnn))
    elif is_gpu_package or package.cuda:
        yield Framework("tensorflow", name, package, True, *_tensorflow_needs(package, system))
    else:
        yield without_cuda


def _tensorflow_needs(package: Package, system: System) -> tuple[Version, Version]:
    """The build's own word wins, as conda's differ from the table. It seldom gives cuDNN's minor."""
    cuda, cudnn = Version(package.cuda), cudnn_version(package.cudnn)
    row = TABLES.tensorflow.build(Version(package.version))
    if row is None:
        return cuda, cudnn
    tested = (system.system == "Windows" and row.windows_cudnn) or row.cudnn
    is_as_tested = cuda.release in ((), row.cuda) and cudnn == (tested.major,)
    return cuda or row.cuda, tested if is_as_tested or not cudnn else cudnn


def _jax(packages: dict[str, Package]) -> Iterator[Framework]:
    plugins = [name for name in packages if re.fullmatch(r"jax-cuda\w*-plugin", name)]
    trial = packages.get("jax", Package()).trial
    for name in plugins:
        yield Framework("jax", name, replace(packages[name], trial=trial), True, cuda_in_name(name))
    if plugins:
        return
    jaxlib = replace(packages.get("jaxlib", Package()), trial=trial)
    if jaxlib.cuda or "cuda" in (jaxlib.version or ""):
        yield Framework("jax", "jaxlib", jaxlib, True, Version(jaxlib.cuda) or cuda_in_name(jaxlib.version or ""))
    elif package := packages.get("jax"):
        yield Framework("jax", "jax", package, bool(package.cuda), Version(package.cuda))


def _cupy(packages: dict[str, Package]) -> Iterator[Framework]:
    for name, package in packages.items():
        if re.fullmatch(r"(amd-)?cupy(-cuda\w*|-rocm[\w-]*)?", name):
            yield Framework("cupy", name, package, name.startswith("cupy-cuda"), cuda_in_name(name))
