"""Remarks that are neither errors nor warnings, and the verdict on a set-up with no error."""

from collections.abc import Iterator

from fulltilt.doctor import jetpack, remedies
from fulltilt.doctor.finding import Finding, commands, listed, steps
from fulltilt.doctor.frameworks import Framework, is_past_windows_support
from fulltilt.doctor.machine import Machine, name_of
from fulltilt.doctor.tables import TABLES, Range
from fulltilt.doctor.versions import Version

NO_CARD_CODES = "container-no-gpu", "no-nvidia-gpu"  # also as warnings, they say all that there is to say
_NOTHING = "Nothing to fix."


def unknown_versions(machine: Machine) -> Iterator[Finding]:
    unknown = [str(framework) for framework in machine.frameworks if _is_unknown(machine, framework)]
    if machine.driver.version and not machine.driver_version and not machine.is_jetson:
        unknown.append(f"driver {machine.driver.version}")
    newest = max(map(Version, TABLES.release_drivers))
    for toolkit in machine.snapshot.toolkits:
        if not Version(toolkit.version) or newest.is_below(Version(toolkit.version)):
            unknown.append(f"the toolkit {toolkit.version or ''} in {toolkit.path}".replace("  ", " "))
    if unknown:
        message = f"Unknown to doctor's tables, and so not fully checked: {listed(unknown)}."
        yield Finding("unknown-version", "info", message, "That is no fault. A newer fulltilt may know more.")


def _is_unknown(machine: Machine, framework: Framework) -> bool:
    newest = {"torch": TABLES.torch.releases[-1].version, "jax": TABLES.jax.newest}.get(framework.kind, Version())
    has_unknown_cuda = framework.uses_cuda and not machine.driver_floor(framework.cuda)
    return not framework.version or newest.is_below(framework.version) or has_unknown_cuda


def python_unsupported(machine: Machine) -> Iterator[Finding]:
    for framework in machine.frameworks:
        pythons, trial = _pythons_of(framework), framework.package.trial
        if pythons and pythons[1].is_below(machine.python) and not (trial and trial.outcome == "finished"):
            message = f"{framework} is made for Python {pythons[0]} to {pythons[1]}, and this is {machine.python}."
            fix = steps(
                f"If it does not install or import, use Python {pythons[1]}, for example with conda:",
                commands(f"conda create -n {framework.kind} python={pythons[1]}"),
            )
            yield Finding("python-too-new", "info", message, fix)


def _pythons_of(framework: Framework) -> Range | None:
    if framework.kind == "torch" and (release := TABLES.torch.release(framework.version)):
        return release.python
    if framework.kind == "tensorflow" and (build := TABLES.tensorflow.build(framework.version)):
        return build.python
    return None


def card_retired(machine: Machine) -> Iterator[Finding]:
    """For builds that do not list their kernels, which leaves only this to go by."""
    last = min(machine.last_cudas(), default=Version())
    for framework in machine.cuda_frameworks:
        if not framework.package.archs and last.is_below(framework.cuda) and not framework.ran_on_gpu:
            message = f"{framework} is built for CUDA {framework.cuda}, but a card here was dropped after CUDA {last}."
            yield Finding("card-retired", "info", message, f"To use it, install a build for CUDA {last} or older.")


def tensorflow_without_cuda(machine: Machine) -> Iterator[Finding]:
    found = machine.framework("tensorflow")
    if not found or found.uses_cuda or not found.version or not machine.card_works:
        return
    if is_past_windows_support(found, machine.os):
        return
    fix = steps(
        "If that is not intended, this lists what the GPU build needs:",
        commands(f"fulltilt doctor --for tensorflow=={found.version.release}"),
    )
    if machine.is_jetson:
        fix = jetpack.install_build(machine, "tensorflow")
    yield Finding("tensorflow-cpu-build", "info", f"{found} is built for the CPU alone, so it ignores the card.", fix)


def verdict(machine: Machine, findings: list[Finding]) -> Iterator[Finding]:
    if any(finding.severity == "error" or finding.code in NO_CARD_CODES for finding in findings):
        return
    gpus = listed(map(name_of, machine.snapshot.gpus))
    ready = [
        framework
        for framework in machine.frameworks
        if framework.ran_on_gpu or (machine.card_works and framework.uses_cuda and machine.driver_floor(framework.cuda))
    ]
    if not gpus:
        where = "is visible in this container" if machine.os.container else "was found"
        fix = "If the host has one, start the container with `--gpus all`." if machine.os.container else _NOTHING
        yield Finding("no-gpu", "info", f"No GPU {where}, so everything runs on the CPU.", fix)
    elif machine.cards and not machine.driver.version:
        message = f"This container has no driver for the {gpus}, so everything runs on the CPU."
        fix = jetpack.start_container() if machine.is_jetson else "Start the container with `--gpus all`."
        yield Finding("no-gpu", "info", message, fix)
    elif not machine.frameworks:
        message = f"None of torch, TensorFlow, JAX and CuPy is installed in this Python to use the {gpus}."
        fix = remedies.install_cuda_torch(machine) if machine.card_works else "Install one, or try another --python."
        yield Finding("no-framework", "info", message, fix)
    elif ready and not any(finding.code in ("card-retired", "python-too-new") for finding in findings):
        message = _healthy(machine, ready) + _three_cuda_versions(machine, ready)
        has_warnings = any(finding.severity == "warning" for finding in findings)
        yield Finding("healthy", "info", message, "Nothing to fix for running it." if has_warnings else _NOTHING)
    elif machine.is_mac and machine.gpus_of("apple") and machine.framework("torch"):
        message = f'A Mac has no CUDA and needs none: torch\'s default build uses the {gpus} as the device "mps".'
        yield Finding("healthy", "info", message, _NOTHING)
    elif not machine.cards and not any(framework.uses_rocm for framework in machine.frameworks):
        rocm = remedies.install_rocm_torch(machine) if machine.gpus_of("amd") else ""
        fix = steps("If ROCm supports the card, install torch's ROCm build:", rocm) if rocm else _NOTHING
        yield Finding("gpu-unused", "info", f"No framework here is built for the {gpus}, so they use the CPU.", fix)
    elif not findings:
        yield Finding("healthy", "info", f"No fault was found with {listed(machine.frameworks)}.", _NOTHING)


def _healthy(machine: Machine, ready: list[Framework]) -> str:
    cards = listed(map(name_of, machine.cards or machine.snapshot.gpus))
    if all(framework.ran_on_gpu for framework in ready):
        return f"{listed(ready)} computed the right answer on the {cards}."
    return f"The driver and the {cards} suit {listed(ready)}."


def _three_cuda_versions(machine: Machine, ready: list[Framework]) -> str:
    if not machine.card_works:
        return ""
    toolkit = machine.compiling_toolkit
    driver = machine.driver_cuda() or "unknown"
    nvcc = (toolkit.version or "unknown") if toolkit else "none here"
    built_for = listed(framework.cuda for framework in ready if framework.cuda) or "unknown"
    return (
        f" CUDA versions need not agree: nvidia-smi shows the newest that the driver knows ({driver}), nvcc that of "
        f"the toolkit for compiling ({nvcc}), and a framework runs with the one it was built for ({built_for}). "
        "A driver runs every older CUDA, and from CUDA 11 on, the newer ones of its own major version too."
    )


RULES = unknown_versions, python_unsupported, card_retired, tensorflow_without_cuda
