"""Whether each framework's build has code for the NVIDIA cards."""

import re
from collections.abc import Iterator

from fulltilt.doctor import remedies
from fulltilt.doctor.finding import Finding, commands, listed, steps
from fulltilt.doctor.frameworks import Framework
from fulltilt.doctor.machine import Machine, name_of
from fulltilt.doctor.snapshot import Gpu
from fulltilt.doctor.tables import TABLES
from fulltilt.doctor.versions import Version

_ARCH = re.compile(r"(sm|compute)_([0-9]{1,2})([0-9])([af]?)")


def cpu_only_build(machine: Machine) -> Iterator[Finding]:
    if not machine.card_works:
        return
    works = f"so it cannot use the {listed(map(name_of, machine.cards))}, although the driver works."
    torch, jax = machine.framework("torch"), machine.framework("jax")
    if torch and _is_build_known(torch) and not torch.uses_cuda and not torch.ran_on_gpu:
        why = " On Windows, a plain `pip install torch` gives such a build." if machine.is_windows else ""
        message = f"{torch} is built without CUDA, {works}{why}"
        yield Finding("cpu-only-build", "error", message, remedies.install_cuda_torch(machine), ("torch",))
    if jax and not jax.uses_cuda and not jax.ran_on_gpu:
        message = f"{jax} has no CUDA plugin, {works}"
        yield Finding("cpu-only-build", "error", message, remedies.install_cuda_jax(machine), ("jax",))


def _is_build_known(torch: Framework) -> bool:
    """An install that was cut short says nothing of its CUDA, unless by the tag in its version."""
    version, trial = torch.package.version or "", torch.package.trial
    return bool(version) and ("+" in version or trial is None or trial.outcome != "import-failed")


def arch_unsupported(machine: Machine) -> Iterator[Finding]:
    for framework in machine.cuda_frameworks:
        if machine.is_jetson and not machine.driver_runs(framework.cuda):
            continue  # driver-too-old has the same fix
        if left_out := cards_without_kernels(machine, framework):
            cards = listed(f"{name_of(card)} (compute capability {card.compute_capability})" for card in left_out)
            built_for = listed(framework.package.archs or [])
            message = f"{framework} has no kernels for the {cards}. It was built for {built_for}."
            fix = steps(_another_build(machine, framework), _use_the_others(machine, framework))
            yield Finding("arch-unsupported", "error", message, fix, (framework.kind,))


def cards_without_kernels(machine: Machine, framework: Framework) -> list[Gpu]:
    return [] if framework.ran_on_gpu else [card for card in machine.visible_cards if _lacks_kernels(framework, card)]


def _lacks_kernels(framework: Framework, card: Gpu) -> bool:
    archs = [match for arch in framework.package.archs or [] if (match := _ARCH.fullmatch(arch))]
    capability = Version(card.compute_capability).release
    return bool(archs) and len(capability) == 2 and not any(_runs(arch, capability, framework.cuda) for arch in archs)


def _use_the_others(machine: Machine, framework: Framework) -> str:
    others = ",".join(str(number) for number, card in enumerate(machine.cards) if not _lacks_kernels(framework, card))
    # Left to itself, CUDA numbers the cards by speed, and not as nvidia-smi does.
    settings = machine.shell.set("CUDA_DEVICE_ORDER", "PCI_BUS_ID"), machine.shell.set("CUDA_VISIBLE_DEVICES", others)
    return others and steps("Or leave that card out, and use the others:", commands(*settings))


def _runs(arch: re.Match[str], card: Version, cuda: Version) -> bool:
    kind, target, suffix = arch[1], (int(arch[2]), int(arch[3])), arch[4]
    if suffix == "a":
        return target == card
    is_portable = kind == "compute" and not suffix  # PTX, which the driver compiles for any later card
    if not is_portable and target != card and _is_across_families(Version(f"{arch[2]}.{arch[3]}"), card, cuda):
        return False
    return target <= card and (is_portable or target[0] == card.major)


def _is_across_families(target: Version, card: Version, cuda: Version) -> bool:
    """Whether kernels for a Jetson meet another card, or the reverse."""
    jetson = TABLES.jetson
    return bool(jetson.board(target) or (jetson.board(card) and cuda < jetson.shares_kernels_from))


def _another_build(machine: Machine, framework: Framework) -> str:
    if machine.is_jetson:
        return remedies.install_for_jetson(machine, framework.kind)
    if framework.kind == "torch":
        return remedies.install_cuda_torch(machine)
    direction = "an older" if machine.last_cudas() else "a newer"
    return f"Install {direction} release of {framework.name}, or build it from source for this card."


RULES = cpu_only_build, arch_unsupported
