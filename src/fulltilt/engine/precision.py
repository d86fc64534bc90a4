"""The number format that a step computes in. Weights and optimizer state keep their own."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulltilt.engine import arithmetic, extension
from fulltilt.engine.fallback import notice
from fulltilt.engine.tf32 import using_tf32
from fulltilt.errors import InputError

MIXED = {"bfloat16": torch.bfloat16, "float16": torch.float16}
PRECISIONS = ("float32", "fast", *MIXED)
_CPU_FEATURES = {"bfloat16": ("avx512_bf16", "amx_bf16", "bf16"), "float16": ("avx512_fp16", "amx_fp16", "fp16_arith")}


def check_precision(name: str, device: torch.device) -> None:
    if not isinstance(name, str) or name not in PRECISIONS:
        raise InputError(f"There is no precision {name!r}. Choose one of {', '.join(PRECISIONS)}.")
    if name in MIXED and not torch.amp.is_autocast_available(device.type):
        raise InputError(f"PyTorch has no mixed precision on {device}. Use float32.")
    if name == "bfloat16" and device.type == "cuda":
        with torch.cuda.device(device):
            if not torch.cuda.is_bf16_supported(including_emulation=False):
                raise InputError(f"{torch.cuda.get_device_name()} does not compute in bfloat16. Use float16.")


def _is_emulated_on_this_cpu(name: str) -> bool:
    features = extension.cpu_features()
    return bool(features) and not any(map(features.get, _CPU_FEATURES[name]))


class Precision:
    """Autocast and, for float16, loss scaling, on the device of `weight`. In float32 it changes no setting."""

    def __init__(self, name: str, weight: Tensor) -> None:
        check_precision(name, weight.device)
        if name == "float16" and weight.dtype != torch.float32:
            raise InputError(f"Precision float16 needs float32 weights, not {weight.dtype}. Call model.float() first.")
        if name in MIXED and weight.is_cpu and _is_emulated_on_this_cpu(name):
            notice(
                name, f'this processor has no {name} arithmetic, so training will be slow. Use the precision "fast".'
            )
        self.name = name
        self.is_mixed, self.may_overflow = name in MIXED, name == "float16"
        self._weight = weight  # not its device, since the model may still move
        self._scaler = torch.amp.GradScaler(weight.device.type) if self.may_overflow else None

    def autocast(self) -> AbstractContextManager[Any]:
        """For the forward pass and the loss."""
        if not self.is_mixed:
            return self._fast_arithmetic()
        # A cached cast would outlive the update, or be left out of a CUDA graph.
        return torch.autocast(self._weight.device.type, MIXED[self.name], cache_enabled=False)

    def _fast_arithmetic(self) -> AbstractContextManager[Any]:
        """For either pass. It changes nothing unless the precision is "fast"."""
        if self.name != "fast":
            return nullcontext()
        return using_tf32() if self._weight.is_cuda else arithmetic.fast()

    def backward(self, loss: Tensor) -> None:
        """In float16 it scales the loss, so that small gradients survive."""
        if self._scaler is not None:
            loss = self._scaler.scale(loss.to(self._weight.device, torch.float32))
        with self._fast_arithmetic():
            loss.backward()

    def update(self, optimizer: Optimizer, update: Callable[[Optimizer], object]) -> bool:
        """Unscale the gradients and call `update`, unless they overflowed. Returns whether it was called."""

        def step() -> bool:
            update(optimizer)
            return True

        groups = optimizer.param_groups
        if self._scaler is None or all(p.grad is None for group in groups for p in group["params"]):
            return step()
        self._scaler.scale(self._weight.new_zeros(()))  # makes the scale, on a worker that has had no samples yet
        stepped = self._scaler.step(cast(Optimizer, SimpleNamespace(param_groups=groups, step=step)))
        self._scaler.update()
        return bool(stepped)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._scaler is None else self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._scaler is not None:
            self._scaler.load_state_dict(state)
