"""Running out of memory."""

import torch

_PHRASES = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")


class PeerOutOfMemoryError(MemoryError):
    """Another worker has called this attempt at a step off."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in _PHRASES)
