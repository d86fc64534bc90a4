"""The environment variables that bear on finding a GPU, building for one, or choosing the CPU kernels."""

import re

from fulltilt.doctor.probe.cudnn import CUDNN
from fulltilt.doctor.probe.machine import Machine
from fulltilt.doctor.probe.toolkits import RUNTIME

_NAMES = re.compile(
    r"""
    (CUDA|NVIDIA|HIP|ROCR)_VISIBLE_DEVICES | NVIDIA_DRIVER_CAPABILITIES | LD_LIBRARY_PATH | NVCC_CCBIN
    | CUDA_(HOME|ROOT|PATH|PATH_V\d+_\d+|TOOLKIT_ROOT_DIR|SDK_ROOT_DIR|DEVICE_ORDER|FORCE_PTX_JIT)
    | CUDNN_(ROOT|PATH|HOME|INCLUDE_DIR|LIBRARY) | ROCM_(HOME|PATH) | HSA_OVERRIDE_GFX_VERSION
    | TORCH_CUDA_ARCH_LIST | JAX_(PLATFORMS|PLATFORM_NAME|SKIP_CUDA_CONSTRAINTS_CHECK) | OCL_ICD_(VENDORS|FILENAMES)
    | FULLTILT_ISA
    """,
    re.VERBOSE,
)


def variables_that_matter(machine: Machine, uuids: list[str]) -> dict[str, str]:
    """Of PATH, only the folders that have to do with CUDA."""
    variables = {name: value for name, value in machine.env.items() if _NAMES.fullmatch(name)}
    if "CUDA_VISIBLE_DEVICES" in variables:
        entries = variables["CUDA_VISIBLE_DEVICES"].split(",")
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(_as_index(entry, uuids) for entry in entries)
    folders = [
        folder
        for folder in machine.folders_in("PATH")
        if re.search("(?i)cuda|cudnn", folder) or machine.names(folder, rf"nvcc(\.exe)?|{RUNTIME}|{CUDNN}")
    ]
    if folders:
        variables["PATH"] = machine.paths.pathsep.join(dict.fromkeys(folders))
    return dict(sorted(variables.items()))


def _as_index(entry: str, uuids: list[str]) -> str:
    """A card's UUID, or its start, is private; whether it names a card must still be seen."""
    if not entry.strip().startswith("GPU-") or not uuids or not all(uuids):
        return entry
    matches = [index for index, uuid in enumerate(uuids) if uuid.lower().startswith(entry.strip().lower())]
    return str(matches[0]) if len(matches) == 1 else "<uuid of no card>"
