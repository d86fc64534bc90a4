"""Packages that are at odds with each other or with the system, whatever the state of the card."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from fulltilt.doctor import jetpack
from fulltilt.doctor.finding import Finding, commands, listed, steps
from fulltilt.doctor.frameworks import Framework, is_past_windows_support
from fulltilt.doctor.machine import Machine
from fulltilt.doctor.snapshot import Cudnn
from fulltilt.doctor.tables import TABLES
from fulltilt.doctor.torch_builds import install_torch
from fulltilt.doctor.versions import Version, cuda_in_name, cudnn_version, is_prerelease


def tensorflow_on_windows(machine: Machine) -> Iterator[Finding]:
    tensorflow, last = machine.framework("tensorflow"), TABLES.tensorflow.last_on_windows
    if tensorflow and is_past_windows_support(tensorflow, machine.os) and (row := TABLES.tensorflow.build(last)):
        message = f"{tensorflow} cannot use a GPU on Windows, whatever CUDA is installed. The last that can is {last}."
        fix = steps(
            "Run `wsl --install`, and install TensorFlow inside WSL2:",
            commands(machine.shell.pip("install", "tensorflow[and-cuda]")),
            f"Or stay on Windows, with Python {row.python[0]} to {row.python[1]}, "
            f"CUDA {row.cuda} and cuDNN {row.cudnn}:",
            commands(machine.shell.pip("install", f"tensorflow=={last}.*", "numpy<2")),
        )
        yield Finding("tf-native-windows", "error", message, fix, ("tensorflow",))


def rival_cupys(machine: Machine) -> Iterator[Finding]:
    cupys = [framework for framework in machine.frameworks if framework.kind == "cupy"]
    if len(cupys) > 1:
        at_hand = {Version(toolkit.version).major for toolkit in machine.snapshot.toolkits if toolkit.on_path}
        at_hand |= {framework.cuda.major for framework in machine.cuda_frameworks if framework.kind != "cupy"}
        kept = max(cupys, key=lambda cupy: (machine.driver_runs(cupy.cuda), cupy.cuda.major in at_hand, cupy.cuda))
        message = f"{listed(cupys)} are installed together, and overwrite each other's files."
        fix = _reinstall(machine, [cupy.name for cupy in cupys], [kept.name])
        yield Finding("conflicting-packages", "error", message, fix, ("cupy",))


def rival_nvidia_wheels(machine: Machine) -> Iterator[Finding]:
    names: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for name, component, cuda in machine.nvidia_wheels():
        if cuda is not None:
            names[component][cuda] = name
    if rivals := [by_cuda for by_cuda in names.values() if len(by_cuda) > 1]:
        in_use = [framework.cuda.major for framework in machine.cuda_frameworks]
        kept = [by_cuda[next((cuda for cuda in in_use if cuda in by_cuda), max(by_cuda))] for by_cuda in rivals]
        # Frameworks pin these, so the same versions must come back.
        pinned = [f"{name}=={found}" if (found := Version(machine.packages[name].version)) else name for name in kept]
        everything = [name for by_cuda in rivals for name in by_cuda.values()]
        message = f"NVIDIA's packages for two CUDA versions overwrite each other's files: {listed(everything)}."
        kinds = tuple(framework.kind for framework in machine.cuda_frameworks)
        yield Finding("conflicting-packages", "error", message, _reinstall(machine, everything, pinned), kinds)


def _reinstall(machine: Machine, everything: list[str], kept: list[str]) -> str:
    return steps(
        "Remove them all, since removing one damages the other, and install again for one CUDA:",
        commands(machine.shell.pip("uninstall -y", *everything), machine.shell.pip("install", *kept)),
    )


def torchvision_mismatch(machine: Machine) -> Iterator[Finding]:
    torch, vision = machine.framework("torch"), machine.packages.get("torchvision")
    if torch is None or vision is None or not torch.version or not vision.version:
        return
    if cause := _other_release(torch, vision.version) or _other_build(torch, vision.version):
        message = f"torchvision {vision.version} does not belong to {torch}: {cause}."
        fix = steps("Install the two together:", install_torch(machine, torch.version.release, _variant_of(torch)))
        if machine.is_jetson:
            fix = jetpack.install_build(machine, "torchvision")
        yield Finding("torchvision-mismatch", "error", message, fix, ("torchvision",))


def _other_release(torch: Framework, vision: str) -> str:
    found, expected = Version(vision).release, TABLES.torch.torchvision_of(torch.version)
    if len(found) < 2:
        return ""
    if is_prerelease(vision) and is_prerelease(torch.package.version) and abs(found[1] - (expected or found)[1]) < 2:
        return ""  # the numbers of two nightlies need not move on the same day
    if expected:
        return "" if found == expected else f"that torch needs torchvision {expected}"
    owner = next((row.version for row in TABLES.torch.releases if row.torchvision == found), None)
    if owner and owner <= torch.version and Version(vision) >= TABLES.torch.first_unpinned_torchvision:
        return ""
    return f"it is for torch {owner}" if owner and TABLES.torch.release(torch.version) else ""


def _other_build(torch: Framework, vision: str) -> str:
    if vision.endswith("+cpu") and (torch.uses_cuda or torch.uses_rocm):
        return "it is built for the CPU alone, so its operators fail on GPU tensors"
    cuda = cuda_in_name(vision)
    if cuda and not torch.uses_cuda:
        return f"it is built for CUDA {cuda}, and torch without CUDA"
    if cuda.is_below(torch.cuda) or torch.cuda.is_below(cuda):
        return f"it is built for CUDA {cuda}, and torch for CUDA {torch.cuda}"
    return ""


def _variant_of(torch: Framework) -> str:
    if tag := re.search(r"\+(cu[0-9]+|rocm[0-9.]+|xpu|cpu)$", torch.package.version or ""):
        return tag[1]
    return "cu" + "".join(map(str, torch.cuda.release)) if torch.cuda else "cpu"


def cudnn_beside_torchs(machine: Machine) -> Iterator[Finding]:
    torch = machine.framework("torch")
    if torch is None or len(torch.cudnn) < 2 or machine.is_windows:
        return
    folders = machine.snapshot.env.get("LD_LIBRARY_PATH", "").split(":")
    same_major = [copy for copy in machine.snapshot.cudnn if cudnn_version(copy.version).major == torch.cudnn.major]
    older = [copy for copy in same_major if cudnn_version(copy.version).is_below(torch.cudnn.release)]
    newer = [copy for copy in same_major if torch.cudnn.release.is_below(cudnn_version(copy.version)) and copy.on_path]
    shadowing = [copy for copy in older if _without(folders, [copy]) != folders]
    if shadowing and not torch.ran_on_gpu:
        message = f"LD_LIBRARY_PATH puts {_copies(shadowing)} ahead of the {torch.cudnn} that {torch} brings and needs."
        yield Finding("cudnn-shadowed", "error", message, _hide(machine, folders, shadowing), ("torch",))
    elif newer:
        trial = torch.package.trial
        has_failed = trial and (trial.outcome == "crashed" or any(d.is_gpu and d.error for d in trial.devices))
        message = (
            f"The loader also finds {_copies(newer)}, newer than the {torch.cudnn} that {torch} brings. "
            f"Parts of the two can mix, which {'may be why its trial failed' if has_failed else 'has crashed torch'}."
        )
        fix = steps("" if has_failed else "Act only if torch crashes in a convolution.", _hide(machine, folders, newer))
        yield Finding("cudnn-mixed", "error" if has_failed else "info", message, fix, ("torch",))


def _copies(copies: list[Cudnn]) -> str:
    return listed(f"cuDNN {copy.version} in {copy.path}" for copy in copies)


def _without(folders: list[str], copies: list[Cudnn]) -> list[str]:
    unwanted = {posixpath.normpath(copy.path) for copy in copies}
    return [folder for folder in folders if posixpath.normpath(folder) not in unwanted]


def _hide(machine: Machine, folders: list[str], copies: list[Cudnn]) -> str:
    shell, kept = machine.shell, _without(folders, copies)
    if kept == folders:
        return f"Uninstall the system's cuDNN, or move its libcudnn* files out of {copies[0].path}. torch has its own."
    rest = ":".join(filter(None, kept))
    command = shell.set("LD_LIBRARY_PATH", rest) if rest else shell.unset("LD_LIBRARY_PATH")
    if "<" in rest:  # a private name was taken out, so the value cannot be written anew
        unwanted = " ".join(f"-e {shell.quote(folder)}" for folder in folders if folder not in kept)
        command = (
            f'''export LD_LIBRARY_PATH="$(echo "$LD_LIBRARY_PATH" | tr : '\\n' | grep -vxF {unwanted} | paste -sd:)"'''
        )
    return steps("Take it off LD_LIBRARY_PATH, here and in the profile or module that adds it:", commands(command))


RULES = tensorflow_on_windows, rival_cupys, rival_nvidia_wheels, torchvision_mismatch, cudnn_beside_torchs
