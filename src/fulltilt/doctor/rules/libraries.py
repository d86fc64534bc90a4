"""CUDA and cuDNN for TensorFlow and CuPy, which do not carry their own."""

import re
from collections.abc import Iterator

from fulltilt.doctor import jetpack, remedies
from fulltilt.doctor.finding import Finding, commands, listed, steps
from fulltilt.doctor.frameworks import Framework
from fulltilt.doctor.machine import Machine
from fulltilt.doctor.snapshot import Cudnn, Toolkit
from fulltilt.doctor.tables import TABLES
from fulltilt.doctor.versions import Version, cudnn_version

_FIRST_CUPY_FOR_A_FAMILY = Version("11.2")  # before it, each CUDA release had a wheel of its own


def cuda_runtime(machine: Machine) -> Iterator[Finding]:
    has_rival_cupys = sum(framework.kind == "cupy" for framework in machine.frameworks) > 1
    for framework in machine.cuda_frameworks:
        if framework.kind not in ("tensorflow", "cupy") or not _is_judged(machine, framework):
            continue
        if _has_runtime_wheel(machine, framework):
            continue
        toolkits = _suitable_toolkits(machine, framework)
        if not toolkits and not (framework.kind == "cupy" and has_rival_cupys):
            yield _runtime_missing(machine, framework)
        elif toolkits and not any(map(_is_loaded, toolkits)):
            toolkit = max(toolkits, key=lambda toolkit: Version(toolkit.version).release == framework.cuda.release)
            what = f"CUDA {Version(toolkit.version)}"
            yield _not_on_path(machine, framework, what, remedies.library_folder(machine, toolkit))


def cudnn(machine: Machine) -> Iterator[Finding]:
    tensorflow = machine.framework("tensorflow")
    if tensorflow is None or not _is_judged(machine, tensorflow):
        return
    copies, needed = _cudnn_copies(machine), tensorflow.cudnn
    suitable = [copy for copy in copies if _cudnn_suits(copy, needed)]
    needs = f"{tensorflow} needs cuDNN" + (f" {needed.release} or a later {needed.major}.x" if needed else "")
    if not copies:
        message = f"{needs}, and no cuDNN is installed. It does not come with the CUDA toolkit."
        yield Finding("cudnn-missing", "error", message, _install_cudnn(machine, tensorflow), ("tensorflow",))
    elif not suitable:
        message = f"{needs}, but there is only {listed(f'{copy.version} in {copy.path}' for copy in copies)}."
        yield Finding("cudnn-wrong-version", "error", message, _install_cudnn(machine, tensorflow), ("tensorflow",))
    elif not any(copy.on_path for copy in suitable):
        yield _not_on_path(machine, tensorflow, f"cuDNN {cudnn_version(suitable[0].version)}", suitable[0].path)


def toolkit_incomplete(machine: Machine) -> Iterator[Finding]:
    tensorflow = machine.framework("tensorflow")
    if tensorflow is None or not _is_judged(machine, tensorflow) or _has_runtime_wheel(machine, tensorflow):
        return
    toolkits = [toolkit for toolkit in _suitable_toolkits(machine, tensorflow) if _is_loaded(toolkit)]
    files = [name for toolkit in toolkits for name in toolkit.libraries or []]
    missing = _absent(TABLES.tensorflow.libraries, files) if files else []
    if _lacks_cusolver_10(tensorflow, toolkits, files):
        missing = ["cusolver64_10.dll" if machine.is_windows else "libcusolver.so.10"]
    if missing:
        toolkit = toolkits[0]
        message = (
            f"{tensorflow} loads {listed(missing)}, which CUDA {Version(toolkit.version)} in {toolkit.path} lacks."
        )
        fix = remedies.install_cuda_extra(machine, tensorflow) or remedies.install_toolkit(machine, tensorflow.cuda)
        yield Finding("library-missing", "error", message, fix, ("tensorflow",))


def _lacks_cusolver_10(tensorflow: Framework, toolkits: list[Toolkit], files: list[str]) -> bool:
    row = TABLES.tensorflow.build(tensorflow.version)
    if row is None or row.no_cusolver_10_in is None or not toolkits:
        return False
    if files:
        return not any(re.search(r"cusolver(\.so\.|64_)10", file) for file in files)
    versions = [Version(toolkit.version) for toolkit in toolkits]
    return all(len(version) > 1 and version.is_within(*row.no_cusolver_10_in) for version in versions)


def cudnn_incomplete(machine: Machine) -> Iterator[Finding]:
    tensorflow = machine.framework("tensorflow")
    if tensorflow is None or not _is_judged(machine, tensorflow):
        return
    copies = [copy for copy in _cudnn_copies(machine) if copy.on_path and _cudnn_suits(copy, tensorflow.cudnn)]
    if copies and all(copy.libraries for copy in copies):
        files = [name for copy in copies for name in copy.libraries or []]
        if missing := _absent(TABLES.cudnn_parts.get(tensorflow.cudnn.major, []), files):
            message = f"cuDNN is several libraries, and the copy in {copies[0].path} lacks {listed(missing)}."
            yield Finding("library-missing", "error", message, _install_cudnn(machine, tensorflow), ("tensorflow",))


def _is_judged(machine: Machine, framework: Framework) -> bool:
    """Not if its CUDA is unknown to the tables, nor if it ran: conda's builds, for one, find CUDA by themselves."""
    return bool(machine.driver_floor(framework.cuda)) and not framework.ran_on_gpu


def _is_loaded(toolkit: Toolkit) -> bool:
    """Its nvcc can be on PATH while the loader finds none of its libraries. A runtime that is gone is another fault."""
    lacks_runtime = toolkit.libraries is not None and bool(_absent(["cudart"], toolkit.libraries))
    return toolkit.on_path and (toolkit.runtime_on_path is not False or lacks_runtime)


def _is_same_cuda(found: Version, needed: Version) -> bool:
    """Before CUDA 11, the minor is part of each library's name. An unknown version gets the benefit of the doubt."""
    parts = min(len(found), len(needed), 2 if needed.major < 11 else 1)
    return found[:parts] == needed[:parts]


def _suitable_toolkits(machine: Machine, framework: Framework) -> list[Toolkit]:
    return [found for found in machine.snapshot.toolkits if _is_same_cuda(Version(found.version), framework.cuda)]


def _has_runtime_wheel(machine: Machine, framework: Framework) -> bool:
    return any(
        _is_same_cuda(Version(str(cuda or machine.packages[name].version)), framework.cuda)
        for name, component, cuda in machine.nvidia_wheels()
        if component == "cuda-runtime"
    )


def _cudnn_copies(machine: Machine) -> list[Cudnn]:
    wheels = [name for name, component, _ in machine.nvidia_wheels() if component == "cudnn"]
    in_wheels = [Cudnn(f"the package {name}", machine.packages[name].version, on_path=True) for name in wheels]
    return [*machine.snapshot.cudnn, *in_wheels]


def _cudnn_suits(copy: Cudnn, needed: Version) -> bool:
    found = cudnn_version(copy.version)
    return not found or not needed or (found.major == needed.major and not found.is_below(needed.release))


def _absent(libraries: list[str], files: list[str]) -> list[str]:
    return [name for name in libraries if not any(re.match(rf"(lib)?{name}(64_|\.so)", file) for file in files)]


def _runtime_missing(machine: Machine, framework: Framework) -> Finding:
    cuda = framework.cuda
    needed = f"exactly CUDA {cuda.release}" if cuda.major < 11 else f"CUDA {cuda.major}.x"
    others = listed(f"CUDA {toolkit.version}" for toolkit in machine.snapshot.toolkits)
    found = (
        f"there is only {others}" if others else "they are not installed (the CUDA in nvidia-smi is only the driver's)"
    )
    fix = remedies.install_toolkit(machine, cuda)
    if framework.kind == "tensorflow":
        fix = remedies.install_cuda_extra(machine, framework) or fix
    elif framework.version.major >= 14 and not machine.is_jetson:
        fix = steps("Let pip install them:", commands(machine.shell.pip("install", f"{framework.name}[ctk]")))
    versions = [Version(toolkit.version) for toolkit in machine.snapshot.toolkits]
    at_hand = max((v.major for v in versions if v >= _FIRST_CUPY_FOR_A_FAMILY and machine.driver_runs(v)), default=0)
    if framework.kind == "cupy" and at_hand in TABLES.family_drivers:
        swap = machine.shell.pip("uninstall -y", framework.name), machine.shell.pip("install", f"cupy-cuda{at_hand}x")
        fix = steps(f"Take the CuPy for the CUDA {at_hand} that is here:", commands(*swap), f"Or keep this one. {fix}")
    message = f"{framework} needs the libraries of {needed}, and {found}."
    return Finding("cuda-runtime-missing", "error", message, fix, (framework.kind,))


def _not_on_path(machine: Machine, framework: Framework, what: str, folder: str) -> Finding:
    shell = machine.shell
    message = f"{framework} cannot find {what}, since {folder} is not on {shell.library_variable}."
    is_on_wrong_path = not machine.is_windows and folder in machine.snapshot.env.get("PATH", "").split(":")
    lead = "It is on PATH, which Linux searches only for programs. Add it here:" if is_on_wrong_path else ""
    fix = steps(
        lead or f"Add the folder of {what}:", commands(shell.prepend(shell.library_variable, folder)), shell.how_to_keep
    )
    return Finding("library-not-on-path", "error", message, fix, (framework.kind,))


def _install_cudnn(machine: Machine, tensorflow: Framework) -> str:
    if machine.is_jetson:
        return jetpack.install_libraries(machine)
    toolkits, shell = _suitable_toolkits(machine, tensorflow), machine.shell
    wheel, needed = f"nvidia-cudnn-cu{tensorflow.cuda.major}", tensorflow.cudnn.release
    if wheel in machine.packages and needed:
        upgrade = commands(shell.pip("install", f"{wheel}>={needed},<{needed.major + 1}"))
        return steps("Install the version that fits:", upgrade, remedies.keep_apart_from_torch(machine))
    toolkit = max(toolkits, key=_is_loaded, default=remedies.usual_toolkit(machine, tensorflow.cuda))
    folder = remedies.library_folder(machine, toolkit)
    files = r"every bin\cudnn*.dll" if machine.is_windows else "every libcudnn*.so* (with `cp -P`, to keep the links)"
    return remedies.install_cuda_extra(machine, tensorflow) or (
        f"Download cuDNN {tensorflow.cudnn.release} for CUDA {tensorflow.cuda.release} from {TABLES.links.cudnn} and "
        f"unpack it. Copy {files} into {folder}, which must be on {shell.library_variable}, "
        "ahead of any other cuDNN."
    )


RULES = cuda_runtime, cudnn, toolkit_incomplete, cudnn_incomplete
