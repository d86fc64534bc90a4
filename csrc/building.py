"""Compiles fulltilt._native, for this machine or, with zig, for another. setup.py and scripts/wheels call this.

The kernels are compiled once for each instruction set, with the flags in flags.json. The one for GCC keeps it from
turning short copy loops into calls to memcpy and memset.
"""

import json
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

SOURCE = Path(__file__).resolve().parent
ZIG = "ziglang>=0.17,<0.18"

_FLAGS = json.loads((SOURCE / "flags.json").read_text())
_COMMON = ["-std=c++20", "-O3", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", f"-I{SOURCE}"]
# From the plainest to the most demanding. The linker keeps the first copy of an inline function that several of them
# share, so in this order no code calls a copy with instructions that its processor may lack.
_INSTRUCTION_SETS = {"x86_64": ["portable", "avx2", "avx512"], "aarch64": ["portable", "neon"]}
_ZIG_SYSTEMS = {"linux": "linux-gnu.2.28", "win32": "windows-gnu", "darwin": "macos.13.0"}
_PROBE = """#include <algorithm>
#include <bit>
#include <span>
typedef float Vec __attribute__((vector_size(16)));
int main() { int all[]{1}; return std::ranges::max(std::span(all)) + std::bit_cast<int>(Vec{}[0]); }
"""


class BuildError(Exception):
    """Its text is meant for the user."""


@dataclass(frozen=True)
class Target:
    system: str = sys.platform
    processor: str = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine())

    def zig(self) -> list[str]:
        """Left to itself, zig would use every instruction of the processor that it runs on."""
        system = _ZIG_SYSTEMS.get(self.system, "native")
        system = "linux-musl" if self == Target() and "musl" in (sysconfig.get_config_var("SOABI") or "") else system
        return [sys.executable, "-m", "ziglang", "c++", "-target", f"{self.processor}-{system}", "-mcpu=baseline", "-s"]


@dataclass(frozen=True)
class Python:
    """The interpreter to build for."""

    headers: Path
    library: Path | None = None  # to link with, on Windows
    stable_abi: bool = False  # from 3.12

    @classmethod
    def running(cls, *, stable_abi: bool) -> "Python":
        name = "python3.lib" if stable_abi else "python{}{}.lib".format(*sys.version_info)
        library = Path(sys.base_prefix, "libs", name) if sys.platform == "win32" else None
        return cls(Path(sysconfig.get_path("include")), library, stable_abi)


def system_compiler() -> list[str] | None:
    """The first that works. Finding the command shows little: macOS has a c++ that only offers to install one."""
    given = [shlex.split(os.environ["CXX"], posix=os.name == "posix")] if os.environ.get("CXX") else []
    usual = [] if sys.platform == "win32" else [["c++"], ["g++"], ["clang++"]]
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "probe.cpp")).write_text(_PROBE)
        for compiler in given or usual:
            try:
                _run([*compiler, "-std=c++20", source, "-o", Path(folder, "probe")])
            except BuildError:
                continue
            return compiler
    return None


def zig_has_a_wheel() -> bool:
    """Asking for it elsewhere would stop the whole install."""
    return Target().system in _ZIG_SYSTEMS and Target().processor in _INSTRUCTION_SETS


def compile_kernels(compiler: list[str], target: Target, folder: Path) -> list[Path]:
    """The objects that do not depend on Python, in the order in which to link them."""
    sets = _INSTRUCTION_SETS.get(target.processor, ["portable"])
    flags = _FLAGS["kernels"].split()
    is_clang = "ziglang" in compiler or "clang" in _run([*compiler, "--version"])
    flags += [] if is_clang else _FLAGS["kernels_with_gcc"].split()
    jobs = {
        folder / f"{source.stem}.o": [source, *(f"-DFULLTILT_HAS_{name}" for name in sets)]
        for source in sorted([*SOURCE.glob("runtime/*.cpp"), *SOURCE.glob("plans/*.cpp")])
    }
    for name in sets:
        own = [f"-DFULLTILT_ISA={name}", f"-DFULLTILT_IS_{name}", *flags, *_FLAGS["instruction_sets"][name].split()]
        jobs |= {folder / f"{name}-{source.stem}.o": [source, *own] for source in sorted(SOURCE.glob("kernels/*.cpp"))}
    return _compile(compiler, jobs)


def link_extension(compiler: list[str], target: Target, python: Python, kernels: list[Path], file: Path) -> None:
    import nanobind

    library = Path(nanobind.include_dir()).parent
    flags = [f"-I{folder}" for folder in (python.headers, library / "include", library / "ext/robin_map/include")]
    flags += ["-DNB_COMPACT_ASSERTIONS", "-fno-strict-aliasing", "-include", "cstdio"]  # some of its headers need that
    flags += ["-DPy_LIMITED_API=0x030C0000"] * python.stable_abi
    sources = *sorted(SOURCE.glob("python/*.cpp")), library / "src" / "nb_combined.cpp"
    jobs = {kernels[0].with_name(f"python-{source.stem}.o"): [source, *flags] for source in sources}
    bindings = _compile(compiler, jobs)
    # Elsewhere than on Windows, Python's own symbols are found when the module is loaded.
    symbols = [python.library] if python.library else ["-undefined", "dynamic_lookup"] * (target.system == "darwin")
    _run([*compiler, "-O3", "-shared", *bindings, *kernels, *symbols, "-o", built := kernels[0].with_name(file.name)])
    file.unlink(missing_ok=True)  # a running program may have the old one mapped
    file.write_bytes(built.read_bytes())


def require_headers(python: Python) -> None:
    if not (python.headers / "Python.h").is_file():
        raise BuildError(
            f"Python's header files are not in {python.headers}. "
            "Install python3-dev (Debian, Ubuntu) or python3-devel (Fedora)."
        )


def _compile(compiler: list[str], jobs: dict[Path, list[str | Path]]) -> list[Path]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(min(cores or 1, 16)) as pool:  # each compiler takes a few hundred MB
        list(pool.map(_run, ([*compiler, *_COMMON, *job, "-c", "-o", file] for file, job in jobs.items())))
    return list(jobs)


def _run(command: list[str | Path]) -> str:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]} cannot be run: {error.strerror}.") from None
    if done.returncode:
        raise BuildError(f"The compiler failed with status {done.returncode}:\n{(done.stdout + done.stderr)[-2000:]}")
    return done.stdout
