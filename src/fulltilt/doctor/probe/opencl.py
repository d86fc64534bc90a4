"""The OpenCL platforms."""

from fulltilt.doctor.probe.machine import Machine
from fulltilt.doctor.probe.packages import Environment


def find_opencl_platforms(machine: Machine, environment: Environment) -> list[str] | None:
    """Asked from inside the environment, since conda and pyopencl's wheels bring loaders of their own."""
    told, _ = machine.ask("platforms", python=environment.python)
    platforms: list[str] | None = told.get("platforms")
    return platforms
