"""The C++ compiler that nvcc would call, and Visual Studio."""

from fulltilt.doctor.probe.machine import Machine, first_match, json_objects
from fulltilt.doctor.snapshot import Compiler, VisualStudio

_YEARS = {"15": "2017", "16": "2019", "17": "2022", "18": "2026"}
_CUSTOMIZATIONS = ("MSBuild/Microsoft/VC/v*/BuildCustomizations", "Common7/IDE/VC/VCTargets/BuildCustomizations")


def find_host_compiler(machine: Machine, studios: list[VisualStudio]) -> Compiler | None:
    if machine.is_windows:
        on_path = (compiler_in_banner(machine.run(cl).output) for cl in machine.programs("cl")[:1])
        return next(filter(None, (*on_path, *(_default_toolset(machine, studio) for studio in studios))), None)
    if machine.system == "Darwin" and machine.run("/usr/bin/xcode-select", "-p").status != 0:
        return None  # gcc would open a window that offers to install it
    for name in filter(None, (machine.env.get("NVCC_CCBIN"), "gcc", "cc", "clang")):
        for program in machine.programs(name)[:1]:
            if compiler := compiler_in_banner(machine.run(program, "-v").output):
                return compiler
    return None


def compiler_in_banner(banner: str) -> Compiler | None:
    """From `gcc -v`, `clang -v`, or `cl` in any language."""
    for name, before in (("clang", "clang version "), ("gcc", "^gcc version "), ("msvc", r"C/C\+\+\D*")):
        if version := first_match(rf"{before}(\d+(?:\.\d+){{0,2}})", banner):
            return Compiler(name, version)
    return None


def find_visual_studio(machine: Machine) -> list[VisualStudio]:
    """The newest first."""
    found = []
    for folder in machine.program_files():
        for vswhere in machine.glob(folder, "Microsoft Visual Studio/Installer/vswhere.exe"):
            listing = machine.run(vswhere, "-products", "*", "-prerelease", "-format", "json", "-utf8").output
            for entry in json_objects(listing):
                # It also lists other products that share the installer, such as SQL Server Management Studio.
                if "installationPath" in entry and "Ssms" not in str(entry.get("productId")):
                    major = str(entry.get("installationVersion")).partition(".")[0]
                    found.append((major, str(entry["installationPath"])))
        for tools in machine.glob(folder, "Microsoft Visual Studio/*/*/VC/Tools"):
            found.append((machine.paths.basename(machine.join(tools, "../../..")), machine.join(tools, "../..")))
    studios = {
        machine.identity(path): VisualStudio(_YEARS.get(release, release), _cuda_integration(machine, path), path)
        for release, path in found
    }
    return sorted(studios.values(), key=lambda studio: studio.version, reverse=True)


def _cuda_integration(machine: Machine, studio: str) -> list[str]:
    """A version counts only if none of its files is missing."""
    versions = []
    for folder in (folder for pattern in _CUSTOMIZATIONS for folder in machine.glob(studio, pattern)):
        names = {name.lower() for name in machine.names(folder)}
        for props in machine.names(folder, r"CUDA \d+\.\d+\.props"):
            version = props[len("CUDA ") : -len(".props")]
            if names >= {f"cuda {version}.targets", f"cuda {version}.xml", f"nvda.build.cudatasks.v{version}.dll"}:
                versions.append(version)
    return list(dict.fromkeys(versions))


def _default_toolset(machine: Machine, studio: VisualStudio) -> Compiler | None:
    """Toolset 14.38 holds compiler 19.38."""
    tools = machine.join(studio.path or "", "VC")
    default = machine.read(machine.join(tools, "Auxiliary/Build/Microsoft.VCToolsVersion.default.txt"))
    for toolset in (default, *reversed(machine.names(machine.join(tools, "Tools/MSVC")))):
        if rest := first_match(r"^14\.(\d+\.\d+)", toolset):
            return Compiler("msvc", f"19.{rest}")
    return None
