"""Faults that only a Jetson has."""

from collections.abc import Iterator

from fulltilt.doctor.finding import Finding, commands, steps
from fulltilt.doctor.machine import Machine
from fulltilt.doctor.snapshot import Trial


def was_denied_the_gpu(trial: Trial | None) -> bool:
    return trial is not None and "NvRmMemInitNvmap failed with Permission denied" in trial.everything_said


def no_permission(machine: Machine) -> Iterator[Finding]:
    jetson = machine.snapshot.jetson
    is_denied = any(was_denied_the_gpu(package.trial) for package in machine.packages.values())
    is_denied |= jetson is not None and jetson.may_open_gpu is False
    if not is_denied or any(framework.ran_on_gpu for framework in machine.frameworks):
        return
    message = "This user may not open the Jetson's GPU, whose device files belong to the groups video and render."
    fix = steps("Join those groups, then log out and in again:", commands('sudo usermod -aG video,render "$USER"'))
    if machine.os.container:
        fix = "Start the container with `--group-add` and the host's number for each: `getent group video render`."
    yield Finding("jetson-no-permission", "error", message, fix)


RULES = (no_permission,)
