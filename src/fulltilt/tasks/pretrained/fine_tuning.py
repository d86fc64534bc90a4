"""How much of a trained body to train further, once its head has been fitted."""

from dataclasses import replace
from statistics import median

from torch import nn

from fulltilt.kinds.recipe import FixedWork, Recipe
from fulltilt.tasks.pretrained.backbones import head_of

FEWEST_SAMPLES_FOR_THE_BODY = 200  # fewer can spoil features that suited the photos already

_WORK = FixedWork(6e7, 3, 12)
_RATE_PER_WEIGHT = 0.002


def plan_fine_tuning(model: nn.Module, samples: int, input_shape: tuple[int, ...]) -> Recipe:
    """`model` must hold its trained weights, which set the rate."""
    if samples < FEWEST_SAMPLES_FOR_THE_BODY:
        return Recipe.for_a_fitted_head(samples)
    # The head was fitted to features that the norms' statistics gave, and small batches would give others.
    recipe = _WORK.recipe(input_shape, samples, rate=_rate_for(model), trains_norms=False)
    return replace(recipe, most_epochs=recipe.epochs)


def freeze(model: nn.Module, recipe: Recipe) -> None:
    """What the recipe does not train."""
    model.train().requires_grad_(recipe.trains_body)
    head_of(model).requires_grad_(True)
    for layer in model.modules():
        if getattr(layer, "running_var", None) is not None:
            layer.train(recipe.trains_norms)


def _rate_for(model: nn.Module) -> float:
    """Adam's steps have the same size for any weights, but one checkpoint's weights are ten times another's."""
    sizes = (float(weight.detach().square().mean().sqrt()) for weight in model.parameters() if weight.dim() > 1)
    return float(f"{_RATE_PER_WEIGHT * median(sizes):.0e}")
