"""ROCm and OpenCL."""

from collections.abc import Iterator

from fulltilt.doctor import remedies
from fulltilt.doctor.finding import Finding, commands, listed, steps
from fulltilt.doctor.machine import Machine, name_of
from fulltilt.doctor.versions import Version

_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
_STAND_INS = {"gfx103": ("gfx1030", "10.3.0"), "gfx110": ("gfx1100", "11.0.0"), "gfx115": ("gfx1100", "11.0.0")}
_OPENCL_PACKAGES = {"amd": "mesa-opencl-icd", "intel": "intel-opencl-icd"}


def rocm_arch_unsupported(machine: Machine) -> Iterator[Finding]:
    torch, cards = machine.framework("torch"), [card for card in machine.gpus_of("amd") if card.gfx]
    if torch is None or not cards or torch.ran_on_gpu:
        return
    targets = [arch.partition(":")[0] for arch in torch.package.archs or [] if arch.startswith("gfx")]
    seen_as = [(card.gfx or "").partition(":")[0] for card in cards]
    if len(override := Version(machine.snapshot.env.get(_OVERRIDE))) == 3:
        seen_as = [f"gfx{override[0]}{override[1]:x}{override[2]:x}"]
    if not targets or any(target in targets for target in seen_as):  # a second card is often the processor's own
        return
    names = listed(map(name_of, cards))
    message = f"{torch} has no kernels for the {names} ({listed(seen_as)}). It was built for {listed(targets)}."
    fix = ["Install a ROCm build that lists the card. The newest is:", remedies.install_rocm_torch(machine)]
    stand_in, value = _STAND_INS.get(seen_as[0][:-1], ("", ""))
    if stand_in in targets:
        fix = [f"Have it run the {stand_in} kernels, which AMD does not support but which usually works:"]
        fix += [commands(machine.shell.set(_OVERRIDE, value)), machine.shell.how_to_keep]
    elif not fix[1]:
        fix = ["Install a ROCm build that lists the card, or use the CPU."]
    yield Finding("rocm-arch-unsupported", "error", message, steps(*fix), ("torch",))


def opencl_no_platform(machine: Machine) -> Iterator[Finding]:
    if "pyopencl" in machine.packages and machine.snapshot.opencl_platforms == []:
        message = "pyopencl is installed, but no OpenCL driver (ICD) is registered, so it finds no device."
        yield Finding("opencl-no-platform", "error", message, _install_opencl(machine), ("pyopencl",))


def _install_opencl(machine: Machine) -> str:
    if machine.os.system != "Linux":
        return "Install the newest graphics driver from the card's maker, which includes OpenCL."
    if machine.is_jetson:
        lead = "JetPack has no OpenCL driver for the GPU. Install one that runs on the CPU:"
        return steps(lead, commands("sudo apt install pocl-opencl-icd"))
    if machine.cards and not machine.os.wsl:
        return steps(
            "NVIDIA's driver includes one. Register it:",
            commands(
                "sudo mkdir -p /etc/OpenCL/vendors",
                "echo libnvidia-opencl.so.1 | sudo tee /etc/OpenCL/vendors/nvidia.icd",
            ),
        )
    for_cards = [name for vendor, name in _OPENCL_PACKAGES.items() if machine.gpus_of(vendor)]
    lead = "Install the card's OpenCL driver" if for_cards else "Install an OpenCL driver that runs on the CPU"
    command = f"sudo apt install {' '.join(for_cards) or 'pocl-opencl-icd'}"
    return steps(f"{lead}. On Ubuntu or Debian:", commands(command))


RULES = rocm_arch_unsupported, opencl_no_platform
