"""Whether a container was meant to have a GPU. A plain `pip install torch` brings CUDA, so that alone says nothing."""

from fulltilt.doctor.frameworks import Framework
from fulltilt.doctor.machine import Machine, name_of
from fulltilt.doctor.tables import TABLES
from fulltilt.doctor.versions import cuda_in_name

_CARD_VARIABLES = "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_NO_CARD = "", "-1", "none", "void"


def sign_of_wanted_gpu(machine: Machine, needing: list[Framework]) -> str:
    """As a sentence, or nothing. A toolkit is none: images for compiling have one."""
    settings = {name: value.strip() for name, value in machine.snapshot.env.items() if name in _CARD_VARIABLES}
    if chosen := next((framework for framework in needing if not _is_default_build(framework)), None):
        return f"A GPU seems to be wanted, since {chosen} is not among the default builds that doctor knows."
    if any(value in _NO_CARD for value in settings.values()):
        return ""
    if cards := machine.cards or machine.snapshot.gpus:
        return f"The host has a card ({name_of(cards[0])})."
    return f"A GPU seems to be wanted, since {next(iter(settings))} is set." if settings else ""


def _is_default_build(framework: Framework) -> bool:
    if framework.kind != "torch":
        return framework.name == "tensorflow"
    if release := TABLES.torch.release(framework.version):
        return framework.cuda.release in ((), cuda_in_name(release.default))
    return not framework.version.is_below(TABLES.torch.releases[0].version)
