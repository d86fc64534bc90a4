"""Whether the examined environment's fulltilt has its compiled kernels."""

from fulltilt.doctor.probe.machine import Machine
from fulltilt.doctor.probe.packages import Environment
from fulltilt.doctor.snapshot import CpuKernels

_MOST_OUTPUT_LINES = 20


def describe_cpu_kernels(machine: Machine, environment: Environment) -> CpuKernels | None:
    told, ran = machine.ask("cpu_kernels", python=environment.python)
    if not told.get("installed"):
        return None
    if told.get("instruction_sets"):
        return CpuKernels(told["instruction_sets"])
    if lines := [line.strip() for line in told.get("build_note", "").splitlines() if line.strip()]:
        return CpuKernels(build_error=lines[0], compiler_output=lines[1:][-_MOST_OUTPUT_LINES:])
    if told.get("done"):
        return CpuKernels(error=told.get("error") or "It has no kernels for this processor.")
    return CpuKernels(error=f"{ran.ending(machine.tool_seconds)}.")
