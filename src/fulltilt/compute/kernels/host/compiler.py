"""The host's C++ compiler, and the flags that it needs."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fulltilt.errors import FulltiltError

NATIVE_FOLDER = Path(__file__).parent
_INSTALL = {
    "darwin": "Install Clang with `xcode-select --install`",
    "linux": "Install GCC or Clang, with `apt install g++` or `dnf install gcc-c++`",
}
_COMMON = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti", "-fsigned-char", "-w")
# None of these changes a result, other than by fusing a product and a sum as CUDA does.
_KERNEL = ("-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", "-Wno-narrowing")
_ALWAYS_CAUGHT = "-fsanitize=integer-divide-by-zero,return"
_CHECKED = ("-O1", _ALWAYS_CAUGHT, "-fsanitize=signed-integer-overflow,alignment", "-finstrument-functions")
_ADDRESS_OPTIONS = ("asan-instrumentation-with-call-threshold=0", "asan-stack=0", "asan-globals=0")


class CompilerError(Exception):
    """It holds what the compiler printed."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    target: tuple[str, ...]  # the flags for this processor
    macros: str  # the predefined ones, which give the compiler's version and the processor's features

    @property
    def key(self) -> list[str]:
        """All that affects what it builds, apart from the user's code."""
        return [*self.command, *self.target, self.macros, *_own_sources()]

    def run(self, *arguments: str | Path, text: str = "") -> str:
        return _run([*self.command, *self.target, *_COMMON, *arguments], text)

    def build_runtime(self, library: Path) -> None:
        self.run("-O2", "-shared", "-pthread", NATIVE_FOLDER / "runtime/launch.cpp", "-o", library, "-ldl")

    def build_kernel(self, code: str, library: Path, *, check: bool) -> None:
        flags = self._checking_flags() if check else ["-O3", _ALWAYS_CAUGHT, "-fno-sanitize-recover=all"]
        if "__clang__" in self.macros:
            # Lanes often hand a shuffle a variable that only one has set. Clang would conclude that all have.
            flags.append("-ftrivial-auto-var-init=pattern")
        compiled = library.with_suffix(".o")
        self.run(*_KERNEL, *flags, "-I", NATIVE_FOLDER, "-c", "-x", "c++", "-", "-o", compiled, text=code)
        # Linked apart, or the compiler would add the sanitizers' runtimes.
        linking = ["-Wl,--no-undefined", "-Wl,-Bsymbolic"] if sys.platform == "linux" else []
        self.run("-shared", *linking, compiled, "-o", library)

    def _checking_flags(self) -> list[str]:
        if "__clang__" not in self.macros:
            options = [f"--param={option}" for option in _ADDRESS_OPTIONS]
            return [*_CHECKED, "-fsanitize=kernel-address,bounds", "-fno-delete-null-pointer-checks", *options]
        options = [*_ADDRESS_OPTIONS, "asan-guard-against-version-mismatch=0"]
        flags = ["-fsanitize=address,array-bounds", "-fsanitize-recover=address", "-fno-delete-null-pointer-checks"]
        return [*_CHECKED, *flags, *(word for option in options for word in ("-mllvm", f"-{option}"))]


def find_compiler() -> Compiler:
    if sys.platform == "win32":
        raise FulltiltError(
            "CUDA C does not run on the CPU under Windows. Run it on an NVIDIA GPU with device='cuda:0' and fulltilt's "
            "`cuda` extra, run Python in WSL, or write the kernel in OpenCL C for device='opencl:0'."
        )
    return _find_compiler(os.environ.get("CXX", "").strip(), os.environ.get("PATH"))


@functools.cache
def _find_compiler(chosen: str, path: str | None) -> Compiler:
    advice = f"{_INSTALL.get(sys.platform, 'Install GCC or Clang')}, or set CXX to the one that you have."
    candidates = [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]
    command = next((each for each in candidates if shutil.which(each[0], path=path)), None)
    if command is None:
        cause = f"CXX is {chosen!r}, which is not a program" if chosen else "none was found"
        raise FulltiltError(f"Running a CUDA kernel on the CPU needs a C++ compiler, and {cause}. {advice}")
    # A shadow stack would forbid switching between fibers.
    is_x86 = platform.machine() == "x86_64"
    native = ("-march=native", "-fcf-protection=none", "-fstack-clash-protection") if is_x86 else ("-mcpu=native",)
    complaint = "it is neither GCC nor Clang"
    for target in (native, ()):
        try:
            macros = _run([*command, *target, "-std=c++17", "-dM", "-E", "-x", "c++", "-"], "")
        except CompilerError as error:
            complaint = str(error).strip().partition("\n")[0] or complaint
            continue
        if "__GNUC__" in macros:
            return Compiler(tuple(command), target, "\n".join(sorted(macros.splitlines())))
    raise FulltiltError(f"`{shlex.join(command)}` cannot compile C++17: {complaint}. {advice}")


def _run(command: Sequence[str | Path], text: str) -> str:
    try:
        done = subprocess.run(
            command,
            input=text,
            env=os.environ | {"LC_ALL": "C"},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise CompilerError(f"{command[0]}: {error.strerror}") from error
    if done.returncode != 0:
        raise CompilerError(done.stderr)
    return done.stdout


@functools.cache
def _own_sources() -> list[str]:
    files = sorted(file for file in NATIVE_FOLDER.parent.rglob("*") if file.suffix in (".h", ".cpp", ".py"))
    return [file.read_text(encoding="utf-8") for file in files]
