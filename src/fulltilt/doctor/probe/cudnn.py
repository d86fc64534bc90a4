"""The copies of cuDNN outside wheels."""

from fulltilt.doctor.probe.loader import Loader, conda_roots, conda_version, is_in_wheel, library_folders, root_above
from fulltilt.doctor.probe.machine import Machine, first_match
from fulltilt.doctor.snapshot import Cudnn, Toolkit

CUDNN = r"libcudnn\.so\.\d+|cudnn64_\d+\.dll"
_ROOT_VARIABLES = ("CUDNN_ROOT", "CUDNN_PATH", "CUDNN_HOME", "CUDNN_LIBRARY", "CUDA_PATH", "CUDA_HOME")


def find_cudnn(machine: Machine, loader: Loader, toolkits: list[Toolkit], prefix: str) -> list[Cudnn]:
    roots = [toolkit.path for toolkit in toolkits] + conda_roots(machine, prefix)
    roots += [root for name in _ROOT_VARIABLES for root in machine.folders_in(name)]
    folders = [folder for root in roots for folder in library_folders(machine, root)]
    folders += [*machine.folders_in("PATH"), *loader.cached_folders()]
    if machine.is_windows:
        folders += machine.glob("C:\\", "tools/cuda/bin")  # where TensorFlow's guide unpacks it
    for program_files in machine.program_files():
        for below in ("bin", "bin/*", "bin/*/x64"):
            folders += machine.glob(program_files, f"NVIDIA/CUDNN/v*/{below}")

    def identity(path: str) -> tuple[str, str]:
        folder, name = machine.paths.split(path)
        return machine.identity(folder), name.lower()

    found = loader.find(CUDNN)
    on_path = set(map(identity, found))
    copies: dict[tuple[str, str], str] = {}
    for path in (*found, *(machine.join(folder, name) for folder in folders for name in machine.names(folder, CUDNN))):
        if not _belongs_to_environment(machine, path, prefix):
            copies.setdefault(identity(path), path)
    return [_describe(machine, path, key in on_path) for key, path in copies.items()]


def version_in_header(header: str) -> str | None:
    parts = [first_match(rf"^#\s*define\s+CUDNN_{part}\s+(\d+)", header) for part in ("MAJOR", "MINOR", "PATCHLEVEL")]
    return ".".join(map(str, parts)) if all(parts) else None


def _belongs_to_environment(machine: Machine, path: str, prefix: str) -> bool:
    """Another environment's wheel on the loader's path is a copy like any other."""
    return is_in_wheel(path) and machine.identity(path).startswith(machine.identity(prefix) + machine.paths.sep)


def _describe(machine: Machine, library: str, on_path: bool) -> Cudnn:
    folder, name = machine.paths.split(library)
    major = first_match(r"(?:\.so\.|64_)(\d+)", name)
    root = root_above(machine.real(folder))
    headers = [path for below in ("include", "include/*") for path in _headers(machine, root, below)]
    # The library's own name comes first, since a header may be left from another copy.
    versions = [
        first_match(r"\.so\.(\d+\.\d+\.\d+)$", machine.real(library)),
        *(first_match(r"\.so\.(.*)", each) for each in machine.names(folder, rf"libcudnn\.so\.{major}\.\d+\.\d+")[-1:]),
        *(version_in_header(machine.read(header)) for header in headers),
        first_match(r"^(\d+\.\d+(?:\.\d+)?)", conda_version(machine, root, "cudnn|libcudnn") or ""),
    ]
    version = next((each for each in versions if each and each.partition(".")[0] == major), major)
    return Cudnn(folder, version, on_path, machine.names(folder, rf"libcudnn\w*\.so\.{major}|cudnn\w*64_{major}\.dll"))


def _headers(machine: Machine, root: str, below: str) -> list[str]:
    """cudnn.h up to 7 and cudnn_version.h since, to which Debian adds such as _v8."""
    names = r"cudnn(_version)?(_v\d+)?\.h"
    return [machine.join(folder, name) for folder in machine.glob(root, below) for name in machine.names(folder, names)]
