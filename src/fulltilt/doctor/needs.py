"""What a release of a framework needs in order to use an NVIDIA card, in the order in which to install it."""

import re
from dataclasses import dataclass, field

from fulltilt.doctor.finding import Finding, commands, listed, steps
from fulltilt.doctor.shell import Shell
from fulltilt.doctor.tables import TABLES, Range
from fulltilt.doctor.torch_builds import index_of
from fulltilt.doctor.versions import Version, cuda_in_name
from fulltilt.errors import InputError

_NAMES = {
    "tensorflow": "tensorflow",
    "tensorflow-gpu": "tensorflow",
    "torch": "torch",
    "pytorch": "torch",
    "jax": "jax",
}
_IN_THE_WHEEL = "It comes with the wheel: there is nothing to install."
_pip = Shell(is_windows=False).pip  # the quoting of requirements is the same in every shell


@dataclass(frozen=True)
class Need:
    component: str
    version: str
    how: str = ""  # as a finding's fix


@dataclass(frozen=True)
class Needs:
    release: str
    needs: list[Need]
    findings: list[Finding] = field(default_factory=list)


def needs_of(request: str) -> Needs:
    """For NAME==VERSION, or for the newest release of NAME in the tables."""
    match = re.fullmatch(r"([a-z-]+)(?:\s*==?\s*([0-9]+\.[0-9]+[a-z0-9.*+]*))?", request.strip().lower())
    if match is None or match[1] not in _NAMES or (match[2] and len(Version(match[2])) < 2):
        raise InputError(
            f"--for takes tensorflow, torch or jax, alone or with a version as in tensorflow==2.3, not {request!r}."
        )
    name = _NAMES[match[1]]
    describe, oldest, newest = {
        "tensorflow": (_tensorflow, TABLES.tensorflow.builds[0].releases[0], TABLES.tensorflow.builds[-1].releases[1]),
        "torch": (_torch, TABLES.torch.releases[0].version, TABLES.torch.releases[-1].version),
        "jax": (_jax, TABLES.jax.plugins[0].since, TABLES.jax.newest),
    }[name]
    version = Version(match[2]) or newest
    if version.is_within(oldest, newest) and (needs := describe(version)):
        return Needs(f"{name} {version}", needs)
    message = f"{name} {version} is unknown to doctor's tables, which have the releases from {oldest} to {newest}."
    fix = f"See that release's own notes. `fulltilt doctor --for {name}` lists the needs of {newest}."
    return Needs(f"{name} {version}", [], [Finding("unknown-version", "info", message, fix)])


def _tensorflow(version: Version) -> list[Need]:
    table, links = TABLES.tensorflow, TABLES.links
    if (build := table.build(version)) is None:
        return []
    has_extra, on_windows = version >= table.first_with_cuda_extra, not table.last_on_windows.is_below(version)
    package = "tensorflow[and-cuda]" if has_extra else "tensorflow-gpu" if version < (2, 1) else "tensorflow"
    cuda = f"{build.cuda} exactly" if build.cuda.major < 11 or build.no_cusolver_10_in else _or_later(build.cuda)
    cudnn = _or_later(build.cudnn) + (f" ({build.windows_cudnn} on Windows)" if build.windows_cudnn else "")
    get_cuda = f"From {links.toolkit} (no need for its driver). Put its lib64 on LD_LIBRARY_PATH."
    get_cudnn = f"For CUDA {build.cuda}, from {links.cudnn} (copy its libraries in beside the toolkit's)."
    if has_extra:
        get_cuda = get_cudnn = "The last step installs it as a wheel."
    elif on_windows:
        get_cuda += " On Windows put its bin on PATH, and to compile CUDA code install Visual Studio first."
    return [
        _driver([build.cuda], on_windows=on_windows),
        Need("CUDA", cuda, get_cuda),
        Need("cuDNN", cudnn, get_cudnn),
        Need("Python", _span(build.python)),
        Need("tensorflow", str(version), commands(_pip("install", _pinned(package, version)))),
    ]


def _torch(version: Version) -> list[Need]:
    if (release := TABLES.torch.release(version)) is None:
        return []
    cudas = {variant: cuda_in_name(variant) for variant in release.cudnn}
    choices = []
    for variant, cuda in cudas.items():
        oldest, newest = TABLES.torch.capabilities[variant]
        choices += [f"With CUDA {cuda}, for compute capability {max(oldest, release.oldest_card)} to {newest}.x:"]
        choices += [commands(_pip("install", _pinned("torch", version), options=index_of(variant)))]
    return [
        _driver(list(cudas.values()), on_windows=True),
        Need("CUDA", " or ".join(map(str, cudas.values())), _IN_THE_WHEEL),
        Need("cuDNN", " or ".join(dict.fromkeys(map(str, release.cudnn.values()))), _IN_THE_WHEEL),
        Need("Python", _span(release.python)),
        Need("torch", str(version), steps(*choices)),
    ]


def _jax(version: Version) -> list[Need]:
    plugins = [plugin for plugin in TABLES.jax.plugins if not version.is_below(plugin.since)]
    python = max(oldest for since, oldest in TABLES.jax.oldest_python.items() if not version.is_below(Version(since)))
    choices = []
    for plugin in plugins:
        choices += [f"With CUDA {plugin.cuda.major}, for compute capability {plugin.oldest_card} and up:"]
        choices += [commands(_pip("install", _pinned(f"jax[cuda{plugin.cuda.major}]", version)))]
    pinned = "; ".join(f"{_or_later(plugin.cudnn)} for CUDA {plugin.cuda.major}" for plugin in plugins)
    cudnn = pinned if version.release == TABLES.jax.newest else "as the plugin pins it"
    return [
        _driver([Version(str(plugin.cuda.major)) for plugin in plugins], on_windows=False),
        Need("CUDA", " or ".join(f"{plugin.cuda.major}.x" for plugin in plugins), _IN_THE_WHEEL),
        Need("cuDNN", cudnn, _IN_THE_WHEEL),
        Need("Python", f"{python} or later"),
        Need("jax", str(version), steps(*choices)),
    ]


def _driver(cudas: list[Version], *, on_windows: bool) -> Need:
    floors: dict[str, list[Version]] = {}
    for cuda in cudas:
        family = Version(str(cuda.major)) if cuda.major >= 11 else cuda
        linux, windows = (TABLES.driver_floor(family, windows=windows) for windows in (False, True))
        floors.setdefault(f"{linux} or newer (Windows: {windows})", []).append(cuda)
    text = "; ".join(floor + f" for CUDA {listed(found)}" * (len(floors) > 1) for floor, found in floors.items())
    wsl = "" if on_windows else " On Windows this release uses a GPU only inside WSL2; the driver goes into Windows."
    return Need("NVIDIA driver", text, f"From {TABLES.links.driver} or on Linux from your distribution.{wsl}")


def _or_later(version: Version) -> str:
    return f"{version} or a later {version.major}.x"


def _span(versions: Range) -> str:
    return f"{versions[0]} to {versions[1]}"


def _pinned(package: str, version: Version) -> str:
    return f"{package}=={version}" + ".*" * (len(version) < 3)
