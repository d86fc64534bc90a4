"""Steps that several fixes share, worded for the examined system."""

from fulltilt.doctor import jetpack
from fulltilt.doctor.finding import commands, listed, steps
from fulltilt.doctor.frameworks import Framework
from fulltilt.doctor.machine import Machine
from fulltilt.doctor.snapshot import Toolkit
from fulltilt.doctor.tables import TABLES
from fulltilt.doctor.torch_builds import fitting_build, install_torch, switch_to
from fulltilt.doctor.versions import Version

_DRIVER_COMMANDS = {
    "ubuntu": "sudo ubuntu-drivers install",
    "debian": "sudo apt install linux-headers-$(uname -r) nvidia-driver  # from non-free",
    "fedora": "sudo dnf install akmod-nvidia xorg-x11-drv-nvidia-cuda  # from RPM Fusion",
    "arch": "sudo pacman -S nvidia-open",
}
_TOOLKIT_VARIABLES = "CUDA_PATH", "CUDA_HOME", "CUDA_TOOLKIT_ROOT_DIR", "CUDA_SDK_ROOT_DIR"


def install_driver(machine: Machine, floor: Version | None = None) -> str:
    if machine.is_jetson:
        return jetpack.install_driver(machine)
    floor = floor or max((machine.driver_floor(framework.cuda) for framework in machine.cuda_frameworks), default=None)
    driver = f"NVIDIA driver {floor} or newer" if floor else "the NVIDIA driver"
    if last := machine.last_driver():
        driver += f" (branch {last} at most, the last for this card)"
    if machine.is_mac:
        return "NVIDIA makes no CUDA driver for macOS any more. Use the CPU, or run Linux or Windows on this machine."
    if machine.os.wsl:
        return f"Install {driver} in Windows, never inside WSL, from {TABLES.links.driver} and run `wsl --shutdown`."
    if machine.os.container:
        return f"Install {driver} on the host, not in the container, and reboot the host."
    if machine.is_windows:
        return f"Install {driver} from {TABLES.links.driver} and restart Windows."
    distribution = machine.os.distribution or ""
    if last and distribution != "ubuntu":  # only Ubuntu's tool chooses the branch by the card
        return f"Install {driver} from your distribution or from {TABLES.links.driver} and reboot."
    if command := _DRIVER_COMMANDS.get(distribution):
        lagging = f"If that gives one below {floor}, take it from {TABLES.links.driver} instead."
        return steps(
            f"Install {driver}, and reboot:", commands(command), lagging if floor and distribution == "debian" else ""
        )
    return f"Install {driver} from your distribution (on Ubuntu: `sudo ubuntu-drivers install`), and reboot."


def install_toolkit(machine: Machine, cuda: Version) -> str:
    if machine.is_jetson:
        return jetpack.install_libraries(machine)
    if len(cuda) == 1:
        family = [release for release in map(Version, TABLES.release_drivers) if release.major == cuda.major]
        cuda = max(family[:1] + [known for known in family if known <= machine.driver_cuda()], default=cuda)
    return steps(
        f"Install the CUDA {cuda.release} toolkit from {TABLES.links.toolkit} and leave out its driver. "
        "It can stand beside other versions. Then select it:",
        select_toolkit(machine, usual_toolkit(machine, cuda)),
    )


def usual_toolkit(machine: Machine, cuda: Version) -> Toolkit:
    """Where NVIDIA's installer puts it."""
    stem = r"C:\Program Files\NVIDIA GPU Computing Toolkit\CUDA\v" if machine.is_windows else "/usr/local/cuda-"
    return Toolkit(f"{stem}{cuda.release}", str(cuda))


def select_toolkit(machine: Machine, toolkit: Toolkit) -> str:
    """For the loader, for nvcc, and for builds, which differ in the variable that they read."""
    shell = machine.shell
    folders = [("PATH", shell.join(toolkit.path, "bin")), (shell.library_variable, library_folder(machine, toolkit))]
    return steps(
        commands(
            *(shell.prepend(variable, folder) for variable, folder in dict.fromkeys(folders)),
            *(shell.set(name, toolkit.path) for name in _TOOLKIT_VARIABLES),
        ),
        shell.how_to_keep,
    )


def library_folder(machine: Machine, toolkit: Toolkit) -> str:
    is_conda = any(word in toolkit.path.lower() for word in ("conda", "mamba", "miniforge", "envs"))
    if not machine.is_windows:
        return machine.shell.join(toolkit.path, "lib" if is_conda else "lib64")
    if is_conda and not toolkit.path.rstrip("\\").endswith("Library"):
        return machine.shell.join(toolkit.path, "Library", "bin")
    return machine.shell.join(toolkit.path, "bin", *["x64"] * (Version(toolkit.version).major >= 13))


def install_cuda_extra(machine: Machine, tensorflow: Framework) -> str:
    """Empty where TensorFlow cannot bring CUDA and cuDNN as wheels."""
    if machine.is_windows or machine.is_jetson or tensorflow.version < TABLES.tensorflow.first_with_cuda_extra:
        return ""
    release = tensorflow.version.release  # not the three numbers, which for 2.16.0rc0 name no release
    wanted = "tf-nightly[and-cuda]" if "nightly" in tensorflow.name else f"tensorflow[and-cuda]=={release}.*"
    install = commands(machine.shell.pip("install", wanted))
    return steps("Let pip install the CUDA and cuDNN that it needs:", install, keep_apart_from_torch(machine))


def keep_apart_from_torch(machine: Machine) -> str:
    if any(framework.kind == "torch" for framework in machine.cuda_frameworks):
        return "torch pins its own versions of NVIDIA's packages, so better give TensorFlow an environment of its own."
    return ""


def install_cuda_torch(machine: Machine) -> str:
    if build := fitting_build(machine):
        return switch_to(machine, build)
    if machine.is_jetson:
        return jetpack.install_build(machine, "torch")
    if build := fitting_build(machine, any_driver=True):
        driver = TABLES.release_drivers[str(build.cuda)].on(machine.has_windows_driver)  # a new card needs it in full
        return steps(install_driver(machine, driver), switch_to(machine, build))
    cards = f" and compute capability {listed(machine.capabilities)}" if machine.capabilities else ""
    return (
        f"No build of torch in doctor's tables suits Python {machine.python}{cards}. `fulltilt doctor --for torch` "
        "shows what the newest needs. If there is none for the card, build torch from source or use the CPU."
    )


def install_for_jetson(machine: Machine, kind: str) -> str:
    return install_cuda_torch(machine) if kind == "torch" else jetpack.install_build(machine, kind)


def install_rocm_torch(machine: Machine) -> str:
    """The commands, or nothing where no release has a ROCm build for this system and Python."""
    releases = [row for row in TABLES.torch.releases if row.rocm]
    releases = [row for row in releases if not machine.python or machine.python.is_within(*row.python)]
    if machine.os.system != "Linux" or not releases:
        return ""
    return install_torch(machine, releases[-1].version, f"rocm{releases[-1].rocm}")


def install_cuda_jax(machine: Machine) -> str:
    if machine.is_windows:
        return 'JAX has no GPU build for Windows. Run `wsl --install`, and in WSL2: pip install "jax[cuda12]"'
    if machine.is_jetson:
        return jetpack.install_build(machine, "jax")
    suitable = [row for row in TABLES.jax.plugins if not any(c.is_below(row.oldest_card) for c in machine.capabilities)]
    if not suitable:
        return f"JAX needs a card of compute capability {TABLES.jax.plugins[0].oldest_card} or more. Use the CPU."
    cuda = Version(str(suitable[0].cuda.major))  # the oldest asks least of the driver
    stale = [name for name in machine.packages if name.startswith("jax-cuda") and f"cuda{cuda}" not in name]
    stale += machine.wheels_left_behind("jax", cuda)
    return steps(
        "" if machine.driver_runs(cuda) else install_driver(machine, machine.driver_floor(cuda)),
        f"Install JAX's plugin for CUDA {cuda}, which brings its own CUDA and cuDNN:",
        commands(
            machine.shell.pip("uninstall -y", *stale) if stale else "",
            machine.shell.pip("install --upgrade", f"jax[cuda{cuda}]"),
        ),
    )


def remove_linux_driver(machine: Machine) -> str:
    return steps(
        "Remove the Linux driver from WSL. On Ubuntu or Debian:",
        commands("sudo apt purge 'nvidia-driver-*' 'libnvidia-compute-*' 'cuda-drivers*'", "sudo ldconfig"),
        "Then run `wsl --shutdown` in Windows. For a toolkit, install the package cuda-toolkit, not cuda.",
    )
