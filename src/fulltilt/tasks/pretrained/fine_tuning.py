"""How much of a trained body to train further, once its head has been fitted."""

import math
from statistics import median

from torch import nn

from fulltilt.kinds.recipe import Recipe, batch_size_for
from fulltilt.tasks.pretrained.backbones import head_of

FEWEST_SAMPLES_FOR_THE_BODY = 200  # fewer can spoil features that suited the photos already

_PIXELS_TO_SEE = 6e7
_FEWEST_EPOCHS, _MOST_EPOCHS = 3, 12
_RATE_PER_WEIGHT = 0.002
_RATE_FOR_A_FINISHED_HEAD = 1e-5


def plan_fine_tuning(model: nn.Module, samples: int, input_shape: tuple[int, ...]) -> Recipe:
    """Freeze what this many samples cannot train. `model` must hold its trained weights, which set the rate."""
    trains_body = samples >= FEWEST_SAMPLES_FOR_THE_BODY
    model.train().requires_grad_(trains_body)
    head_of(model).requires_grad_(True)
    # The head was fitted to features that these statistics gave, and small batches would give others.
    norms = [layer for layer in model.modules() if getattr(layer, "running_var", None) is not None]
    for layer in norms:
        layer.eval()
    epochs, rate = 1, _RATE_FOR_A_FINISHED_HEAD
    note = f"only the head trains, with fewer than {FEWEST_SAMPLES_FOR_THE_BODY} photos"
    if trains_body:
        epochs = min(_MOST_EPOCHS, max(_FEWEST_EPOCHS, round(_PIXELS_TO_SEE / (samples * math.prod(input_shape[1:])))))
        rate, note = _rate_for(model), "all layers are fine-tuned" + ", with batch norm's statistics kept" * bool(norms)
    return Recipe(peak_rate=rate, epochs=epochs, most_epochs=epochs, batch_size=batch_size_for(samples), note=note)


def _rate_for(model: nn.Module) -> float:
    """Adam's steps have the same size for any weights, but one checkpoint's weights are ten times another's."""
    sizes = (float(weight.detach().square().mean().sqrt()) for weight in model.parameters() if weight.dim() > 1)
    return float(f"{_RATE_PER_WEIGHT * median(sizes):.0e}")
