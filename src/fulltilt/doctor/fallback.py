"""The one line that `fulltilt train` logs when it leaves a GPU idle."""

import logging

from fulltilt.hardware.gpus import has_gpu

logger = logging.getLogger(__name__)


def explain_cpu_fallback() -> None:
    reason = ""
    try:
        if not logger.isEnabledFor(logging.WARNING) or not has_gpu():
            return
        reason = _reason()
    except Exception:  # a remark must never stop the training
        logger.debug("The machine could not be examined.", exc_info=True)
    logger.warning(f"Training on the CPU, as PyTorch cannot use the GPU.{reason} `fulltilt doctor` tells more.")


def _reason() -> str:
    from fulltilt.doctor.probe import take_snapshot
    from fulltilt.doctor.rules import diagnose
    from fulltilt.doctor.rules.notes import NO_CARD_CODES

    for trials in (False, True):  # a trial imports torch again, which takes seconds
        for finding in diagnose(take_snapshot(trials=trials, only=["torch"])):
            if finding.stops("torch") or finding.code in ("no-gpu", "gpu-unused", *NO_CARD_CODES):
                return f" {finding.message}"
    return ""
