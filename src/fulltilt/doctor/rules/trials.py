"""Failures seen when the frameworks were really run, unless another finding explains them."""

import re
from collections.abc import Iterator

from fulltilt.doctor import remedies
from fulltilt.doctor.finding import Finding, commands, listed, quoted_error, steps
from fulltilt.doctor.machine import Machine
from fulltilt.doctor.rules.fabric import got_error_802
from fulltilt.doctor.rules.jetson import was_denied_the_gpu
from fulltilt.doctor.snapshot import Trial
from fulltilt.doctor.tables import TABLES

# A missing driver or a hidden card stops no import, so only these explain one that fails.
_LOADING_FAULTS = {
    *("conflicting-packages", "torchvision-mismatch", "cuda-runtime-missing", "library-not-on-path", "library-missing"),
    *("cudnn-missing", "cudnn-wrong-version", "cudnn-shadowed", "cudnn-mixed"),
}
_KERNEL_FAULTS = {"arch-unsupported", "rocm-arch-unsupported", "linux-driver-in-wsl"}
_MISSING_LIBRARY = re.compile(
    r"(lib[\w+-]{1,60}\.so[.0-9]*): cannot open shared object"
    r"|Could not load (?:dynamic )?library '?([\w-]{1,60}\.dll)"
)


def unexplained_failures(machine: Machine, findings: list[Finding]) -> list[Finding]:
    # Where several packages provide one framework, each has the same trial.
    tried = {_kind_of(name): (name, found.trial) for name, found in reversed(machine.packages.items()) if found.trial}
    failures: list[Finding] = []
    for kind, (name, trial) in reversed(tried.items()):
        stopping = [finding for finding in findings if finding.stops(kind)]
        if kind == "torchvision" and any(failure.stops("torch") for failure in failures):
            continue
        if kind == "torchvision":  # it runs on torch, and shares its faults
            stopping += [finding for finding in findings if finding.stops("torch")]
        elif kind == "pyopencl":  # NVIDIA's driver is not the only one that it can use
            stopping = [finding for finding in stopping if finding.about]
        failures += _judge(machine, name, trial, {finding.code for finding in stopping})
    return failures


def _kind_of(name: str) -> str:
    return "tensorflow" if name.startswith("tf-") else name.removeprefix("amd-").partition("-")[0]


def _judge(machine: Machine, name: str, trial: Trial, known: set[str]) -> Iterator[Finding]:
    kind, failed = _kind_of(name), [device for device in trial.devices if device.error is not None]
    title = f"{name} {machine.packages[name].version or ''}".strip()
    said = trial.error or next((device.error for device in failed), None)
    if trial.outcome == "import-failed":
        code, message, is_explained = "import-failed", f"{title} cannot be imported.", bool(known & _LOADING_FAULTS)
    elif trial.outcome == "crashed":
        code, message = "trial-crashed", f"{title} crashed when it was tried."
        is_explained = bool(known & (_LOADING_FAULTS | _KERNEL_FAULTS))
    elif trial.outcome == "timed-out":
        code, message, is_explained = "trial-timed-out", f"{title} did not finish a small computation in time.", False
    elif failed:
        code, message = "trial-failed", f"{title} failed a small computation on {listed(d.device for d in failed)}."
        is_explained = bool(known) and all(device.is_gpu for device in failed)
    elif _should_see_a_gpu(machine, kind) and not any(device.is_gpu for device in trial.devices):
        code, message, is_explained = (
            "gpu-not-seen",
            f"{title} is built for this GPU, but does not see it.",
            bool(known),
        )
    elif trial.error and not trial.devices:
        code, message, is_explained = "trial-failed", f"{title} could not list its devices.", bool(known)
    else:
        return
    is_explained |= "fabric-not-ready" in known and got_error_802(trial)
    is_explained |= "jetson-no-permission" in known and was_denied_the_gpu(trial)
    if is_explained:
        return
    fix = _fix(machine, name, code, said or "")
    if missing := _MISSING_LIBRARY.search(said or ""):
        library, variable = missing[1] or missing[2], machine.shell.library_variable
        code, message = "library-missing", f"{title} cannot load {library}."
        fix = steps(f"If {library} is on this machine, add its folder to {variable}.", _reinstall(machine, name))
    yield Finding(code, "error", message + quoted_error(said), fix, (kind,))


def _should_see_a_gpu(machine: Machine, kind: str) -> bool:
    framework = machine.framework(kind)
    if framework is None:
        return False
    has_rocm_card = any(card.gfx for card in machine.gpus_of("amd"))
    return (framework.uses_cuda and machine.card_works) or (framework.uses_rocm and has_rocm_card)


def _fix(machine: Machine, name: str, code: str, said: str) -> str:
    for variable in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        if (name, code, machine.snapshot.env.get(variable)) == ("jax", "gpu-not-seen", "cpu"):
            return steps(f"{variable} keeps it on the CPU. Unset that:", commands(machine.shell.unset(variable)))
    if "out of memory" in said.lower() or "busy" in said.lower():
        return "The GPU is full or taken. Find the program that holds it (nvidia-smi lists them), and try again."
    if code == "trial-timed-out":
        return "Try again, since a first import from a slow disk can take minutes. If nvidia-smi hangs too, reboot."
    if code == "gpu-not-seen" and machine.os.system == "Linux" and not machine.os.wsl and not machine.is_jetson:
        files = "/dev/nvidia*" if machine.cards else "/dev/kfd and /dev/dri (the groups render and video)"
        lead = f"Check that you may read and write {files}, and reboot: a suspend can leave the driver stuck."
        return steps(lead, _reinstall(machine, name))
    return _reinstall(machine, name, "Unless the message points to another cause")


def _reinstall(machine: Machine, name: str, lead: str = "If that does not help") -> str:
    if machine.is_jetson and (kind := _kind_of(name)) not in ("cupy", "pyopencl"):
        return steps(f"{lead}, it may be the wrong build for this board.", remedies.install_for_jetson(machine, kind))
    version = machine.packages[name].version or ""
    exact = re.fullmatch(r"[0-9.]+(?:\+(cpu|xpu|cu[0-9]+|rocm[0-9.]+))?", version)
    index = f"--index-url {TABLES.links.torch_wheels}/{exact[1]}" if exact and exact[1] and "torch" in name else ""
    command = machine.shell.pip("install --force-reinstall", f"{name}=={version}" if exact else name, options=index)
    return steps(f"{lead}, install it again with all that it depends on:", commands(command))
