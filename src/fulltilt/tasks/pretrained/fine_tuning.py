"""How much of a trained body to train further, once its head has been fitted."""

import math
from dataclasses import dataclass
from statistics import median

from torch import nn

from fulltilt.tasks.pretrained.backbones import head_of

FEWEST_SAMPLES_FOR_THE_BODY = 200  # fewer can spoil features that suited the photos already

_PIXELS_TO_SEE = 6e7
_FEWEST_EPOCHS, _MOST_EPOCHS = 3, 12
_RATE_PER_WEIGHT = 0.002
_RATE_FOR_A_FINISHED_HEAD = 1e-5


@dataclass(frozen=True)
class FineTuning:
    """`rate` is AdamW's peak, for all that trains."""

    epochs: int
    rate: float
    trains_body: bool
    keeps_statistics: bool

    def describe(self) -> str:
        if not self.trains_body:
            return f"only the head trains, with fewer than {FEWEST_SAMPLES_FOR_THE_BODY} photos"
        return "all layers are fine-tuned" + ", with batch norm's statistics kept" * self.keeps_statistics


def plan_fine_tuning(model: nn.Module, samples: int, input_shape: tuple[int, ...]) -> FineTuning:
    """Freeze what this many samples cannot train. `model` must hold its trained weights, which set the rate."""
    trains_body = samples >= FEWEST_SAMPLES_FOR_THE_BODY
    model.train().requires_grad_(trains_body)
    head_of(model).requires_grad_(True)
    # The head was fitted to features that these statistics gave, and small batches would give others.
    norms = [layer for layer in model.modules() if getattr(layer, "running_var", None) is not None]
    for layer in norms:
        layer.eval()
    if not trains_body:
        return FineTuning(1, _RATE_FOR_A_FINISHED_HEAD, trains_body, bool(norms))
    epochs = round(_PIXELS_TO_SEE / (samples * math.prod(input_shape[1:])))
    return FineTuning(min(_MOST_EPOCHS, max(_FEWEST_EPOCHS, epochs)), _rate_for(model), trains_body, bool(norms))


def _rate_for(model: nn.Module) -> float:
    """Adam's steps have the same size for any weights, but one checkpoint's weights are ten times another's."""
    sizes = (float(weight.detach().square().mean().sqrt()) for weight in model.parameters() if weight.dim() > 1)
    return float(f"{_RATE_PER_WEIGHT * median(sizes):.0e}")
