"""The Python environment and its packages, read without importing any."""

import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from fulltilt.doctor.probe.machine import Machine, first_match
from fulltilt.doctor.snapshot import Package
from fulltilt.errors import InputError

# By the name that is imported, the packages that can provide it.
FRAMEWORKS = {
    "torch": r"torch",
    "torchvision": r"torchvision",
    "tensorflow": r"(tensorflow|tf-nightly)(-(gpu|cpu|intel|macos|rocm|aarch64|cpu-aws))?",
    "jax": r"jax",
    "cupy": r"(amd-)?cupy(-cuda\d+x?|-rocm[\d-]+)?",
    "pyopencl": r"pyopencl",
}
_COMPANIONS = r"torchaudio|jaxlib|jax-(cuda|rocm|metal).*|tensorflow-(metal|directml.*)|nvidia-.*|cuda-toolkit"


@dataclass(frozen=True)
class Environment:
    python: str
    version: str | None
    prefix: str
    packages: dict[str, Package]


def read_environment(machine: Machine, python: str | None) -> Environment:
    program = sys.executable if python is None else _program(python)
    told, ran = machine.ask("installed", *FRAMEWORKS, python=program)
    if "version" not in told and python is not None:
        said = "it did not answer" if ran.status is None else ran.output.strip().rpartition("\n")[2][:200]
        raise InputError(
            f"{python} is not a working Python 3.5 or later ({said or 'it said nothing'}). "
            "Give --python the python program of the environment, or its folder."
        )
    wanted = re.compile("|".join([*FRAMEWORKS.values(), _COMPANIONS]))
    packages = {name: Package(version) for name, version in told.get("versions", {}).items() if wanted.fullmatch(name)}
    for framework in told.get("importable", []):
        if not any(re.fullmatch(FRAMEWORKS[framework], name) for name in packages):
            packages[framework] = Package()  # a source tree, or an install that was cut short
    for name, source in told.get("version_files", {}).items():
        packages[name] = build_in_version_file(source, packages[name].version)
    return Environment(program, told.get("version"), told.get("prefix", sys.prefix), dict(sorted(packages.items())))


def build_in_version_file(source: str, recorded_version: str | None) -> Package:
    """torch's version.py has the build tag, which the metadata of its default wheels lacks."""

    def value(name: str) -> str | None:
        return first_match(rf"""^{name}\b[^=\n]*= *["']([^"'\n]+)["']""", source)

    return Package(value("__version__") or recorded_version, cuda=value("cuda"), rocm=value("rocm") or value("hip"))


def _program(python: str) -> str:
    """Links are not followed: a virtual environment's python is one."""
    path = Path(python)
    inside = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe", "python")
    for candidate in (python, *(str(path.absolute() / each) for each in (*inside, ""))):
        if python and (found := shutil.which(candidate)):
            return str(Path(found).absolute())
    raise InputError(
        f"There is no Python program at {python!r}. Give --python the python program of the environment, or its folder."
    )
