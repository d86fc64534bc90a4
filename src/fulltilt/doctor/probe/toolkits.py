"""The CUDA toolkits, from NVIDIA's installers, a distribution or conda."""

import re
from dataclasses import replace

from fulltilt.doctor.probe.loader import Loader, conda_roots, conda_version, is_in_wheel, library_folders, root_above
from fulltilt.doctor.probe.machine import Machine, first_match, json_objects
from fulltilt.doctor.snapshot import Toolkit

RUNTIME = r"libcudart\.so\.[\d.]+|cudart64_\d+\.dll"
_LIBRARY = r"(lib)?(cudart|cublas|cublasLt|cufft|curand|cusolver|cusparse|cupti|nvrtc|nvJitLink)"
_LIBRARIES = rf"{_LIBRARY}(\.so\.[\d.]+|(64)?_[\d_.]+\.dll)"
_ROOT_VARIABLES = r"CUDA_(HOME|ROOT|PATH(_V\d+_\d+)?|TOOLKIT_ROOT_DIR)|CUDAToolkit_ROOT"


def find_toolkits(machine: Machine, loader: Loader, prefix: str) -> list[Toolkit]:
    compiling = [root for nvcc in machine.programs("nvcc") if (root := _root_of_nvcc(machine, nvcc))]
    loading = [root_above(machine.real(folder)) for folder in loader.folders_with(RUNTIME) if not is_in_wheel(folder)]
    others = [value for name, value in machine.env.items() if value and re.fullmatch(_ROOT_VARIABLES, name)]
    others += conda_roots(machine, prefix)
    for folder in machine.program_files():
        others += reversed(machine.glob(folder, "NVIDIA GPU Computing Toolkit/CUDA/v*"))
    if not machine.is_windows:
        others += [*reversed(machine.glob("/usr/local", "cuda*")), *reversed(machine.glob("/opt", "cuda*"))]
        others += map(root_above, machine.folders_in("PATH"))

    toolkits = []
    for root in machine.distinct(map(machine.real, [*compiling, *loading, *others])):
        if toolkit := _describe(machine, root):
            compiles, loads = (machine.identity(root) in map(machine.identity, roots) for roots in (compiling, loading))
            toolkits.append(replace(toolkit, on_path=compiles or loads, runtime_on_path=loads))
    return toolkits


def newest_compilers(host_config: str) -> dict[str, str]:
    """From the conditions that stand before an #error in host_config.h."""
    limits = {}
    conditions = "\n".join(re.findall(r"^#\s*(?:el)?if (.*)\s+#\s*error", host_config, re.MULTILINE))
    for name, macro in (("gcc", "__GNUC__"), ("clang", "__clang_major__"), ("msvc", "_MSC_VER")):
        # The last is the general one: limits for particular platforms come first.
        for or_equal, bound in re.findall(rf"{macro} *>(=?) *(\d{{1,4}})", conditions):
            newest = int(bound) - bool(or_equal)
            limits[name] = f"{newest // 100}.{newest % 100:02}" if name == "msvc" else str(newest)
    return limits


def release_in_nvcc_banner(banner: str) -> str | None:
    return first_match(r"release (\d+\.\d+)", banner)


def release_in_runtime_name(name: str) -> str | None:
    """From CUDA 11 on, the short names give only the major: every 11.x has cudart64_110.dll."""
    if digits := first_match(r"(?i)cudart64_(\d+)", name):
        return f"{digits[:-1]}.{digits[-1]}" if digits[0] in "789" or digits[:2] == "10" else digits[:2]
    return "11" if name.endswith(".so.11.0") else first_match(r"\.so\.(\d+(?:\.\d+)?)", name)


def _root_of_nvcc(machine: Machine, nvcc: str) -> str | None:
    nvcc = machine.real(nvcc)
    if machine.paths.basename(nvcc).lower() not in ("nvcc", "nvcc.exe"):  # a link to ccache
        return None
    root = machine.join(nvcc, "../..")
    if not machine.exists(f"{nvcc}.profile") and not machine.is_windows:
        # A script that passes on to a toolkit. Debian's leads to the compiler alone, whose libraries are in /usr.
        target = first_match(r"""^exec "?(/[^\s"$]+)/bin/nvcc\b""", machine.read(nvcc))
        if target and not target.endswith("/nvidia-cuda-toolkit"):
            return target
    return root


def _describe(machine: Machine, root: str) -> Toolkit | None:
    libraries = [name for folder in library_folders(machine, root) for name in machine.names(folder, _LIBRARIES)]
    runtimes = [name for name in libraries if re.fullmatch(RUNTIME, name, re.IGNORECASE)]
    nvcc = machine.join(root, "bin", "nvcc.exe" if machine.is_windows else "nvcc")
    has_nvcc = machine.exists(nvcc) and machine.identity(_root_of_nvcc(machine, nvcc) or nvcc) == machine.identity(root)
    if not runtimes and not has_nvcc:
        return None
    version = (
        _recorded_version(machine, root)
        or (release_in_nvcc_banner(machine.run(nvcc, "--version").output) if has_nvcc else None)
        or conda_version(machine, root, "cudatoolkit|cuda-cudart")
        or release_in_runtime_name(max(runtimes, key=len, default=""))
    )
    headers = ("include/crt/host_config.h", "targets/*/include/crt/host_config.h", "include/host_config.h")
    host_configs = [path for pattern in headers for path in machine.glob(root, pattern)]
    return Toolkit(
        root,
        ".".join(version.split(".")[:2]) if version else None,
        has_nvcc=has_nvcc,
        libraries=sorted(set(libraries)),
        newest_compiler=newest_compilers(machine.read(host_configs[0])) if host_configs else {},
    )


def _recorded_version(machine: Machine, root: str) -> str | None:
    for entry in json_objects(machine.read(machine.join(root, "version.json")), lambda whole: whole["cuda"]):
        return first_match(r"^(\d+\.\d+)", str(entry.get("version")))
    return first_match(r"CUDA Version (\d+\.\d+)", machine.read(machine.join(root, "version.txt")))
