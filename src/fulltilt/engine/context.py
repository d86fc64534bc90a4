"""The state that a thread puts PyTorch in, and the states in which PyTorch has to do the work itself."""

from collections.abc import Callable
from operator import call

import torch

from fulltilt.engine import internals
from fulltilt.engine.sharding.draws import WholeBatchDraws

# Apart from the grad mode, one of these answers differently whenever PyTorch might run a call differently.
PROBES: tuple[Callable[[], object], ...] = (
    internals.is_autocast_enabled,
    internals.is_tracing,
    internals.is_transform_active,
    internals.forward_ad_level,
    internals.is_forward_ad_enabled,  # which inference mode and autograd functions switch off
    internals.dispatch_mode_count,
    internals.saved_tensor_hooks,
)


def snapshot() -> tuple[object, ...]:
    return tuple(map(call, PROBES))


def fallback_reason() -> str | None:
    if internals.is_autocast_enabled():
        return "autocast is on"
    if internals.is_transform_active() or internals.forward_ad_level() >= 0:
        return "a function transform is active"
    dispatch_modes = map(internals.dispatch_mode_at, range(internals.dispatch_mode_count()))
    if internals.is_tracing() or not all(isinstance(mode, WholeBatchDraws) for mode in dispatch_modes):
        return "PyTorch's calls are being traced"
    return None


def function_modes() -> list[object]:
    """Innermost last, and without the one that only sets the default device."""
    modes = map(internals.function_mode_at, range(internals.function_mode_count()))
    return [mode for mode in modes if not isinstance(mode, internals.DeviceMode)]


def is_inside_autograd_function() -> bool:
    """Forward-mode differentiation is switched off there, as it also is in inference mode."""
    return not (internals.is_forward_ad_enabled() or torch.is_inference_mode_enabled())
