"""What it takes to compile CUDA code. None of it matters for running a wheel."""

from collections.abc import Iterator

from fulltilt.doctor import remedies
from fulltilt.doctor.finding import Finding, commands, listed, steps
from fulltilt.doctor.machine import Machine
from fulltilt.doctor.snapshot import Toolkit, VisualStudio
from fulltilt.doctor.tables import TABLES
from fulltilt.doctor.torch_builds import fitting_build, switch_to
from fulltilt.doctor.versions import Version


def nvcc_torch_mismatch(machine: Machine) -> Iterator[Finding]:
    torch, toolkit = machine.framework("torch"), machine.compiling_toolkit
    if not torch or not toolkit or not torch.cuda or Version(toolkit.version).major in (0, torch.cuda.major):
        return
    message = (
        f"nvcc is from CUDA {toolkit.version} ({toolkit.path}), but {torch} is built for CUDA {torch.cuda}. "
        "That does not affect running torch, but it refuses to build extensions with another major version."
    )
    fix = remedies.install_toolkit(machine, torch.cuda)
    build = fitting_build(machine)
    for other in machine.snapshot.toolkits:
        if Version(other.version).major == torch.cuda.major and other.has_nvcc is not False:
            fix = steps(f"Select CUDA {other.version}, which is installed:", remedies.select_toolkit(machine, other))
            break
    else:
        if build and build.cuda.major == Version(toolkit.version).major:
            fix = steps(fix, f"Or keep the toolkit, and change torch. {switch_to(machine, build)}")
    yield Finding("nvcc-torch-mismatch", "warning", message, fix)


def host_compiler_too_new(machine: Machine) -> Iterator[Finding]:
    compiler, toolkit = machine.snapshot.host_compiler, machine.compiling_toolkit
    if not compiler or not toolkit:
        return
    name, version = compiler.name.lower(), Version(compiler.version)
    if name == "msvc" and version.major == 14:  # the toolset's number for the compiler 19.x
        version = Version(str(version).replace("14", "19", 1))
    newest = Version(toolkit.newest_compiler.get(name)) or TABLES.newest_compiler(name, Version(toolkit.version))
    if newest.is_below(version):
        message = f"nvcc from CUDA {toolkit.version} accepts {name} up to {newest}, and will refuse this {version}."
        later = next((row.cuda[0] for row in TABLES.compilers.get(name, []) if not row.newest.is_below(version)), None)
        torch = machine.framework("torch")
        is_a_way_out = later and (not torch or torch.cuda.major in (0, later.major))  # torch refuses another major
        upgrade = f"Or move to CUDA {later}, which accepts {name} {version}." if is_a_way_out else ""
        yield Finding("host-compiler-too-new", "warning", message, steps(_older(machine, name, newest), upgrade))


def _older(machine: Machine, name: str, newest: Version) -> str:
    if name == "msvc":
        toolset = f"14.{newest[-1]}"
        return steps(
            f"In the Visual Studio Installer, under Individual components, add MSVC build tools v{toolset} or older. "
            "Then build in a Developer Command Prompt, after selecting that version:",
            commands(rf'"%VCINSTALLDIR%Auxiliary\Build\vcvars64.bat" -vcvars_ver={toolset.removesuffix("9")}'),
        )
    c, cxx = (f"{tool}-{newest.major}" for tool in (("gcc", "g++") if name == "gcc" else ("clang", "clang++")))
    variables = {"CC": c, "CXX": cxx, "CUDAHOSTCXX": cxx, "NVCC_PREPEND_FLAGS": f"-ccbin {cxx}"}
    return steps(
        f"Install {c} beside it, and build with that. On Ubuntu or Debian:",
        commands(
            f"sudo apt install {cxx if name == 'gcc' else c}", *map(machine.shell.set, variables, variables.values())
        ),
    )


def visual_studio(machine: Machine) -> Iterator[Finding]:
    toolkit, studios = machine.compiling_toolkit, machine.snapshot.visual_studio
    if toolkit is None or len(cuda := Version(toolkit.version).release) < 2:
        return
    if studios and not any(Version(found).release == cuda for studio in studios for found in studio.cuda_integration):
        message = (
            f"Visual Studio {listed(studio.version for studio in studios)} lacks the build files of CUDA {cuda}, "
            'so CMake and MSBuild will say "No CUDA toolset found". This happens when CUDA was installed first.'
        )
        copying = commands(*(_copy_integration(machine, toolkit, studio) for studio in studios))
        yield Finding("vs-integration-missing", "warning", message, steps("In PowerShell, as administrator:", copying))
    elif machine.is_windows and not studios and not machine.snapshot.host_compiler:
        newest = TABLES.newest_compiler("msvc", cuda)
        year = "2022" if not newest or newest >= (19, 30) else "2019" if newest >= (19, 20) else "2017"
        message = f"Visual Studio is not installed, so nvcc from CUDA {cuda} cannot compile. Wheels run without it."
        fix = (
            f'To compile CUDA code, install Visual Studio {year} with "Desktop development with C++". '
            "Then run CUDA's installer again, which adds its build files to Visual Studio."
        )
        yield Finding("visual-studio-missing", "info", message, fix)


def _copy_integration(machine: Machine, toolkit: Toolkit, studio: VisualStudio) -> str:
    shell, layout = machine.shell, TABLES.visual_studio.get(studio.version)
    source = shell.join(toolkit.path, "extras", "visual_studio_integration", "MSBuildExtensions", "*")
    root = studio.path or shell.join(layout.folder if layout else r"C:\Program Files\Microsoft Visual Studio\*", "*")
    target = shell.join(root, layout.customizations if layout else r"MSBuild\Microsoft\VC\*\BuildCustomizations")
    if "*" not in target:
        return f"Copy-Item {shell.quote(source)} {shell.quote(target)}"
    # The edition is unknown, and the Build Tools are under Program Files (x86).
    target = target.replace("Program Files\\", "Program Files*\\")
    return f"Get-Item {shell.quote(target)} | ForEach-Object {{ Copy-Item {shell.quote(source)} $_.FullName }}"


RULES = nvcc_torch_mismatch, host_compiler_too_new, visual_studio
