"""Tries each framework in a process of its own, and makes a record of however that ended."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from fulltilt.doctor.probe.machine import Machine
from fulltilt.doctor.probe.packages import FRAMEWORKS, Environment
from fulltilt.doctor.probe.processes import Ran
from fulltilt.doctor.snapshot import DeviceTrial, Package, Trial

# TensorFlow, JAX and a Jetson's driver only log why a GPU was passed over.
_LOGGED_REASON = re.compile(
    r"(?:Could not (?:load dynamic|dlopen) library '(?!libnvinfer)|Cannot dlopen some GPU|failed call to cuInit"
    r"|Ignoring visible gpu device|Could not find cuda drivers|CUDA_ERROR_SYSTEM_NOT_READY|NvRmMemInitNvmap failed).*"
)


def with_trials(machine: Machine, environment: Environment, only: Collection[str] | None) -> dict[str, Package]:
    """One after another, so that they do not compete for the GPU's memory."""
    packages = dict(environment.packages)
    for framework, pattern in FRAMEWORKS.items():
        providers = [name for name in packages if re.fullmatch(pattern, name)]
        if providers and (only is None or framework in only):
            told, ran = machine.ask("frameworks", framework, python=environment.python, seconds=machine.trial_seconds)
            build = {key: told[key] for key in ("cuda", "cudnn", "rocm", "archs") if told.get(key) is not None}
            for name in providers:
                version = packages[name].version or told.get("version")
                packages[name] = replace(packages[name], version=version, trial=_trial(machine, told, ran), **build)
    return packages


def _trial(machine: Machine, told: dict[str, Any], ran: Ran) -> Trial:
    devices = [DeviceTrial(**device) for device in told.get("devices", [])]
    if told.get("done"):
        if not told.get("imported"):
            return Trial("import-failed", told.get("error"))
        logged = [] if any(device.is_gpu for device in devices) else _LOGGED_REASON.findall(ran.output)
        return Trial("finished", told.get("error") or "\n".join(dict.fromkeys(logged)) or None, devices)

    ending = ran.ending(machine.trial_seconds)
    if busy := told.get("busy"):
        devices.append(DeviceTrial(**busy, error=ending))
    when = f"on {busy['device']}" if busy else "while looking for devices" if told.get("imported") else "during import"
    last_words = [line.strip() for line in ran.output.splitlines() if line.strip()][-3:]
    error = "\n".join([f"{ending} {when}.", *last_words])
    return Trial("timed-out" if ran.status is None else "crashed", error, devices)
