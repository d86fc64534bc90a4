"""Fixes for a Jetson, where JetPack supplies the driver, CUDA and cuDNN, and those for other machines do harm."""

from fulltilt.doctor.finding import commands, steps
from fulltilt.doctor.machine import Machine
from fulltilt.doctor.tables import TABLES


def title(machine: Machine) -> str:
    return f"JetPack {machine.jetpack.version}" if machine.jetpack else "JetPack"


def install_driver(machine: Machine) -> str:
    return steps(
        f"On a Jetson the driver is part of {title(machine)}, so do not install one for desktop cards. "
        f"Restore it{' on the host' * machine.os.container}, and reboot:",
        commands("sudo apt install --reinstall nvidia-l4t-core nvidia-l4t-cuda"),
        f"If that does not help, flash the board again from {TABLES.links.jetpack}",
    )


def install_libraries(machine: Machine) -> str:
    if machine.os.container:
        return f"Use an image made for {title(machine)}, which has the CUDA and cuDNN for a Jetson."
    return steps(
        f"Install the CUDA and cuDNN of {title(machine)}, and use builds that are made for it:",
        commands("sudo apt install nvidia-jetpack"),
    )


def start_container() -> str:
    return steps(
        "On a Jetson, start the container with NVIDIA's runtime, from an image made for the host's JetPack:",
        commands("docker run --runtime nvidia IMAGE"),
    )


def install_build(machine: Machine, kind: str) -> str:
    """How to get torch, torchvision, tensorflow, jax or cupy with kernels for the board."""
    cuda = machine.driver_cuda()
    if kind == "cupy":
        return f"Uninstall CuPy, and install cupy-cuda{cuda.major or 'NN'}x, for the CUDA of {title(machine)}."
    archs = ";".join(map(str, machine.capabilities))
    if kind == "torchvision":
        return "On a Jetson, take torchvision from where torch came from, or build it from source against that torch."
    if kind == "jax":
        return f"On a Jetson, use a JAX container made for {title(machine)}, or build JAX from source for the board."
    guide = TABLES.links.jetson_torch if kind == "torch" else TABLES.links.jetson_tensorflow
    python = machine.jetpack and machine.jetpack.python
    return steps(
        f"A Jetson needs a {kind} that is built for its JetPack. Uninstall any other, and install NVIDIA's wheel or "
        f"container for {title(machine)}{f' (CUDA {cuda})' if cuda else ''}, as described at {guide}",
        f"NVIDIA's wheels are for Python {python}, so they will not install in this Python {machine.python}."
        if python and machine.python and python != machine.python
        else "",
        f"Or build torch from source, with TORCH_CUDA_ARCH_LIST={archs}." if kind == "torch" and archs else "",
    )
