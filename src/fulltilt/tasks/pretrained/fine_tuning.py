"""How much of a trained body to train further, once its head has been fitted."""

import math
from dataclasses import dataclass

from torch import nn

from fulltilt.tasks.pretrained.backbones import head_of


@dataclass(frozen=True)
class FineTuning:
    """`rate` is AdamW's peak."""

    trained: str
    epochs: int
    rate: float

    def describe(self) -> str:
        return f"fine-tuning {self.trained}"


def plan_fine_tuning(model: nn.Module, samples: int, input_shape: tuple[int, ...]) -> FineTuning:
    """Freeze what this many samples cannot train."""
    model.train()
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()
    if samples < 200:
        model.requires_grad_(False)
        head_of(model).requires_grad_(True)
        return FineTuning("the head only", 1, 1e-5)
    epochs = min(10, max(2, round(4e7 / (samples * math.prod(input_shape[1:])))))
    return FineTuning("all layers", epochs, 1e-4)
