"""Whether CUDA can reach a card at all, and with a driver that is new enough."""

import re
from collections.abc import Iterator

from fulltilt.doctor import jetpack, remedies
from fulltilt.doctor.finding import Finding, Severity, commands, listed, quoted_error, steps
from fulltilt.doctor.frameworks import Framework
from fulltilt.doctor.machine import Machine, name_of
from fulltilt.doctor.rules.builds import cards_without_kernels
from fulltilt.doctor.rules.gpu_wanted import sign_of_wanted_gpu
from fulltilt.doctor.torch_builds import fitting_build, install_torch, switch_to
from fulltilt.doctor.versions import Version

_RIVAL_MODULES = "nouveau", "nova_core"


def find_blocker(machine: Machine) -> Finding | None:
    """A fault that makes every further check of the card and its libraries pointless."""
    needing = [framework for framework in machine.cuda_frameworks if framework.name not in ("jax", "jaxlib")]
    gpus, is_container, has_driver = machine.snapshot.gpus, machine.os.container, machine.snapshot.driver is not None
    if needing and not machine.cards and (gpus or not is_container):
        return _no_nvidia_gpu(machine, needing)
    if is_container and not has_driver:
        return _container_no_gpu(machine, needing) if needing else None
    if machine.cards and not machine.driver.version:
        return _driver_not_loaded(machine)
    module, libraries = Version(machine.driver.kernel_module), machine.driver_version
    # A Jetson's module of that name drives only its screen.
    if module and libraries and not machine.is_jetson and (*module, 0, 0)[:3] != (*libraries, 0, 0)[:3]:
        return _library_mismatch(machine)
    return None


def _no_nvidia_gpu(machine: Machine, needing: list[Framework]) -> Finding:
    gpus = machine.snapshot.gpus
    found = f"this machine has only {listed(map(name_of, gpus))}" if gpus else "no GPU was found on this machine"
    fix = ["If there should be an NVIDIA card, " + _how_to_look_for_a_card(machine)]
    if (torch := machine.framework("torch")) and torch.uses_cuda:
        if machine.gpus_of("amd"):
            rocm = remedies.install_rocm_torch(machine)
            fix += [f"If ROCm supports the AMD card, install torch's ROCm build{':' if rocm else ' from AMD.'}", rocm]
        fix += ["Otherwise torch runs on the CPU as it is. Its CPU build is much smaller:"]
        fix += [install_torch(machine, torch.version.release, "cpu")]
    else:
        fix += ["Otherwise use the CPU: TensorFlow and JAX do so by themselves, and NumPy stands in for CuPy."]
    message = f"CUDA runs only on NVIDIA cards, and {found}. Built for CUDA: {listed(needing)}."
    kinds = tuple(framework.kind for framework in needing)
    is_wanted = not machine.os.container or sign_of_wanted_gpu(machine, needing)
    return Finding("no-nvidia-gpu", "error" if is_wanted else "warning", message, steps(*fix), kinds)


def _how_to_look_for_a_card(machine: Machine) -> str:
    if machine.has_windows_driver:
        return "look for it in Windows' Device Manager, and install its driver in Windows."
    return "look for it with `lspci -d 10de:`. On a cluster or in the cloud, ask for a machine with a GPU."


def _container_no_gpu(machine: Machine, needing: list[Framework]) -> Finding:
    message = f"This container was started without a GPU, so {listed(needing)} can reach no NVIDIA driver."
    kinds = tuple(framework.kind for framework in needing)
    with_gpu = _start_with_gpu(machine)
    if sign := sign_of_wanted_gpu(machine, needing):
        fix = steps(with_gpu, "If you mean to use only the CPU, nothing needs to change.")
        return Finding("container-no-gpu", "error", f"{message} {sign}", fix, kinds)
    fix = "If you mean to use only the CPU, nothing needs to change."
    if (torch := machine.framework("torch")) and torch.uses_cuda:
        fix = steps(f"{fix} torch's CPU build is much smaller:", install_torch(machine, torch.version.release, "cpu"))
    message += " Everything runs on the CPU, and nothing suggests that a GPU was wanted."
    return Finding("container-no-gpu", "warning", message, steps(fix, f"If you do want a GPU: {with_gpu}"), kinds)


def _start_with_gpu(machine: Machine) -> str:
    if machine.is_jetson:
        return jetpack.start_container()
    return steps(
        "Install the NVIDIA Container Toolkit on the host, and start the container again with the GPUs:",
        commands("docker run --gpus all -e NVIDIA_DRIVER_CAPABILITIES=compute,utility IMAGE"),
        "Podman takes `--device nvidia.com/gpu=all`, Apptainer `--nv`, and Kubernetes a limit on nvidia.com/gpu.",
    )


def _driver_not_loaded(machine: Machine) -> Finding:
    state = "is not installed" if machine.snapshot.driver is None else "does not answer"
    message = f"There is a card ({listed(map(name_of, machine.cards))}), but NVIDIA's driver {state}."
    fix = [remedies.install_driver(machine)]
    if machine.driver.linux_libraries_in_wsl:
        message += " A Linux driver inside WSL hides the one that Windows supplies."
        fix = [remedies.remove_linux_driver(machine)]
    elif machine.is_jetson:
        fix[:0] = [jetpack.start_container()] * machine.os.container
    elif machine.os.container:
        fix[:0] = ["If nvidia-smi works on the host, start the container anew with `--gpus all`. If it does not:"]
    elif not machine.has_windows_driver and not machine.is_mac:
        if machine.snapshot.driver is not None:
            fix += ["If it stopped working after a kernel update, rebuild its module instead, and reboot:"]
            fix += [commands("sudo dkms autoinstall")]
        if rival := next((card.kernel_driver for card in machine.cards if card.kernel_driver in _RIVAL_MODULES), None):
            message += f" The {rival} module has the card, and cannot run CUDA."
            fix += [
                f"Keep {rival} from loading, rebuild the initramfs (update-initramfs -u, or dracut -f), and reboot:"
            ]
            fix += [commands(f"echo 'blacklist {rival}' | sudo tee /etc/modprobe.d/blacklist-{rival}.conf")]
        if machine.os.secure_boot is not False:
            lead = (
                "Secure Boot is on, and"
                if machine.os.secure_boot
                else "If `mokutil --sb-state` says enabled, Secure Boot"
            )
            fix += [
                f"{lead} refuses an unsigned module: enrol its key with `mokutil --import`, or turn Secure Boot off."
            ]
    return Finding("driver-not-loaded", "error", message + quoted_error(machine.driver.error), steps(*fix))


def _library_mismatch(machine: Machine) -> Finding:
    driver = machine.driver
    message = (
        f"The driver's libraries are version {driver.version}, but the loaded kernel module is {driver.kernel_module}. "
        "They must be the same. This usually follows a driver update with no reboot."
    )
    fix = steps("Reboot:", commands("sudo reboot"), "If they still differ, remove every NVIDIA driver and install one.")
    if driver.linux_libraries_in_wsl:
        fix = remedies.remove_linux_driver(machine)
    elif machine.os.container:
        fix = (
            "Reboot the host. If they still differ, remove the driver's packages from the image: the host supplies it."
        )
    return Finding("driver-library-mismatch", "error", message, fix)


def linux_driver_in_wsl(machine: Machine) -> Iterator[Finding]:
    if files := machine.driver.linux_libraries_in_wsl:
        message = (
            f"A Linux driver is installed inside WSL, where it can hide the one from Windows: {listed(files[:3])}."
        )
        severity: Severity = "warning" if any(found.ran_on_gpu for found in machine.frameworks) else "error"
        yield Finding("linux-driver-in-wsl", severity, message, remedies.remove_linux_driver(machine))


def driver_too_old(machine: Machine) -> Iterator[Finding]:
    stopped = [found for found in machine.cuda_frameworks if not (found.ran_on_gpu or machine.driver_runs(found.cuda))]
    if not stopped:
        return
    if machine.is_jetson:
        yield _jetpack_too_old(machine, stopped)
        return
    message = f"The NVIDIA driver is {machine.driver.version}, which is too old." + "".join(
        f" {found} is built for CUDA {found.cuda}, which needs {machine.driver_floor(found.cuda)} or newer."
        for found in stopped
    )
    newest = max(framework.cuda for framework in stopped)
    fix = remedies.install_driver(machine, machine.driver_floor(newest))
    kinds = tuple(framework.kind for framework in stopped)
    alternative = ""
    if kinds == ("torch",) and (build := fitting_build(machine)):
        alternative = switch_to(machine, build)
    elif kinds == ("jax",) and machine.driver_runs(Version("12")):
        alternative = remedies.install_cuda_jax(machine)
    elif kinds == ("cupy",) and machine.driver_runs(Version("12")) and stopped[0].version.major >= 14:
        swap = machine.shell.pip("uninstall -y", stopped[0].name), machine.shell.pip("install", "cupy-cuda12x[ctk]")
        alternative = steps("Take the CuPy for CUDA 12, with its libraries:", commands(*swap))
    if kinds == ("torch",) and cards_without_kernels(machine, stopped[0]):
        fix = remedies.install_cuda_torch(machine)
    elif any(last < newest.release for last in machine.last_cudas()):
        fix = (
            alternative or f"The card is too old for CUDA {newest} with any driver. Install a build for an older CUDA."
        )
    elif alternative:
        fix = steps(alternative, f"Or keep that build, and update the driver. {fix}")
    yield Finding("driver-too-old", "error", message, fix, kinds)


def _jetpack_too_old(machine: Machine, stopped: list[Framework]) -> Finding:
    message = f"The driver of {jetpack.title(machine)} is for CUDA {machine.driver_cuda()}." + "".join(
        f" {found} is built for CUDA {found.cuda}, which is too new for it." for found in stopped
    )
    kinds = tuple(framework.kind for framework in stopped)
    fix = steps(*(remedies.install_for_jetson(machine, kind) for kind in dict.fromkeys(kinds)))
    return Finding("driver-too-old", "error", message, fix, kinds)


def devices_hidden(machine: Machine) -> Iterator[Finding]:
    value, count = machine.snapshot.env.get("CUDA_VISIBLE_DEVICES"), len(machine.cards)
    if value is None or not count:
        return
    first = value.partition(",")[0].strip()
    if not value.strip() or re.fullmatch(r"-0*[1-9][0-9]*", first):
        reason = "which hides every card"
    elif re.fullmatch("[0-9]+", first) and float(first) >= count:
        reason = "but the only card is number 0" if count == 1 else f"but the cards are numbered 0 to {count - 1}"
    elif first == "<uuid of no card>":  # as the probe writes it
        reason = "which names none of the cards"
    elif not re.match(r"[+-]?[0-9]|GPU-|MIG-", first) and not any(found.ran_on_gpu for found in machine.frameworks):
        reason = "which starts with neither a card's number nor its UUID"
    else:
        return
    fix = steps(
        "Unset it, here and in any script or profile that sets it:",
        commands(machine.shell.unset("CUDA_VISIBLE_DEVICES")),
        "If a job scheduler set it, ask the scheduler for a GPU instead.",
    )
    yield Finding("devices-hidden", "error", f'CUDA_VISIBLE_DEVICES is "{value}", {reason}, so CUDA sees no GPU.', fix)


RULES = linux_driver_in_wsl, driver_too_old, devices_hidden
