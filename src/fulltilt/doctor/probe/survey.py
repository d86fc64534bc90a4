"""Puts the parts of a snapshot together."""

from collections.abc import Collection

from fulltilt.doctor.probe.cards import find_cards
from fulltilt.doctor.probe.compilers import find_host_compiler, find_visual_studio
from fulltilt.doctor.probe.cpu_kernels import describe_cpu_kernels
from fulltilt.doctor.probe.cudnn import find_cudnn
from fulltilt.doctor.probe.driver import ask_driver, describe_driver
from fulltilt.doctor.probe.fabric import describe_fabric
from fulltilt.doctor.probe.jetson import describe_jetson, with_jetsons_gpu
from fulltilt.doctor.probe.loader import Loader
from fulltilt.doctor.probe.machine import Machine
from fulltilt.doctor.probe.opencl import find_opencl_platforms
from fulltilt.doctor.probe.packages import read_environment
from fulltilt.doctor.probe.privacy import without_private_details
from fulltilt.doctor.probe.system import describe_cpu, describe_system
from fulltilt.doctor.probe.toolkits import find_toolkits
from fulltilt.doctor.probe.trials import with_trials
from fulltilt.doctor.probe.variables import variables_that_matter
from fulltilt.doctor.snapshot import FORMAT_VERSION, Snapshot


def take_snapshot(python: str | None = None, *, trials: bool = True, only: Collection[str] | None = None) -> Snapshot:
    """This machine with the environment of `python`, a program or its folder, and nothing private.

    `only` limits the trials to some of torch, torchvision, tensorflow, jax, cupy and pyopencl.
    """
    return snapshot_of(Machine(), python, only=only if trials else ())


def snapshot_of(machine: Machine, python: str | None = None, *, only: Collection[str] | None = None) -> Snapshot:
    environment = read_environment(machine, python)
    system = describe_system(machine)
    loader = Loader(machine)
    answer = ask_driver(machine)
    if jetson := describe_jetson(machine):
        answer = with_jetsons_gpu(machine, jetson, answer)
    toolkits = find_toolkits(machine, loader, environment.prefix)
    studios = find_visual_studio(machine)
    snapshot = Snapshot(
        format=FORMAT_VERSION,
        os=system,
        python=environment.version,
        cpu=describe_cpu(),
        gpus=find_cards(machine, system, answer.cards),
        driver=describe_driver(machine, system, loader, answer),
        toolkits=toolkits,
        cudnn=find_cudnn(machine, loader, toolkits, environment.prefix),
        host_compiler=find_host_compiler(machine, studios),
        visual_studio=studios,
        opencl_platforms=find_opencl_platforms(machine, environment),
        env=variables_that_matter(machine, answer.uuids),
        packages=with_trials(machine, environment, only),
        fabric=describe_fabric(machine, system, answer),
        jetson=jetson,
        cpu_kernels=describe_cpu_kernels(machine, environment),
    )
    return without_private_details(snapshot, machine)
