"""Fitting a new last layer to what a trained body sees in the photos."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulltilt.engine import arithmetic
from fulltilt.engine.accelerate import on_engine
from fulltilt.engine.modes import model_mode
from fulltilt.errors import InputError
from fulltilt.progress import progress
from fulltilt.tasks.pretrained.backbones import output_layers
from fulltilt.tasks.pretrained.fine_tuning import FEWEST_SAMPLES_FOR_THE_BODY

logger = logging.getLogger(__name__)

Loss = Callable[[Tensor, Tensor], Tensor]

_MOST_SAMPLES = 4000  # with more, fine-tuning has steps enough to finish the head
_MOST_VIEWS = 4
_PICTURES_FOR_VIEWS = 600  # further views of a sample are added only within this total
_CROPPED_SIDES = (0.6, 0.9)
_BATCH_SIZE = 16

# On the squared weights, against the loss summed over the samples, for features whose variances add up to 1.
_PENALTIES = (10, 3, 1, 0.3, 0.1, 0.03, 0.01, 0.003)
_USUAL_PENALTY = 0.1
_BIAS_PENALTY = 0.01  # keeps the bias of a label that no sample has finite
_FOLDS = 5
_FEWEST_TO_VALIDATE = 10
_MOST_PRODUCTS_TO_VALIDATE = 200_000_000  # in one pass over the features
_MOST_ITERATIONS = 100

# A head that is sure of every training photo would leave the body nothing to learn. Scaling changes no answer.
_SOFTENING = 0.35


def fit_head(
    model: nn.Module,
    inputs: Callable[[np.ndarray], Tensor],
    targets: Tensor,
    loss: Loss,
    *,
    seed: int,
    device: torch.device,
) -> None:
    """Set the last layer to the penalised minimum of `loss`, and change nothing else.

    A classifier's scores are then scaled down, if there are samples enough to fine-tune the body.
    `inputs(rows)` gives those samples as the model takes them. `loss` gives a mean, and gets tensors on the CPU.
    The body runs on `device`, and is then moved back.
    """
    random = np.random.default_rng(seed)
    targets = targets.cpu()
    rows = _choose_rows(targets, random)
    views = min(_MOST_VIEWS, max(1, _PICTURES_FOR_VIEWS // len(rows)))
    features = _features(model, _batches(inputs, rows, views, random), views * len(rows), device).unflatten(
        0, (views, -1)
    )
    if not features.isfinite().all():
        raise InputError("The pretrained model gives values that are not finite. Check the weights and the pictures.")
    centre, scale = _centre_and_scale(features.flatten(0, 1))
    problem = _Problem((features - centre) / scale, targets[rows], loss, len(output_layers(model)[0].weight))
    penalty = _cross_validate(problem, random)
    fitted = problem.solve(penalty or _USUAL_PENALTY, problem.zeros())
    if targets.dim() == 1 and len(targets) >= FEWEST_SAMPLES_FOR_THE_BODY:
        fitted *= _SOFTENING
    weight = fitted[:, :-1] / scale
    _write(model, weight, fitted[:, -1] - weight @ centre)
    logger.info(
        f"Head:   fitted to {len(centre):,} features of {len(rows):,} photos"
        + (f", in {views} views each" if views > 1 else "")
        + (f"; penalty {penalty:g}, by cross-validation" if penalty else f"; penalty {_USUAL_PENALTY:g}")
    )


@dataclass(frozen=True)
class _Problem:
    """A solution has a row for each output: its weights, and then its bias."""

    features: Tensor  # (views, samples, features), the unchanged pictures first
    targets: Tensor
    loss: Loss
    outputs: int

    def zeros(self) -> Tensor:
        return self.features.new_zeros(self.outputs, self.features.shape[-1] + 1)

    def part(self, chosen: Tensor, views: int | None = None) -> Self:
        return type(self)(self.features[:views, chosen], self.targets[chosen], self.loss, self.outputs)

    def mean_loss(self, solution: Tensor) -> Tensor:
        """Of a sample, with all of its targets, so that a penalty means the same for any number of them."""
        scores = F.linear(self.features.flatten(0, 1), solution[:, :-1], solution[:, -1])
        return self.loss(scores, torch.cat([self.targets] * len(self.features))) * self.targets[0].numel()

    def solve(self, penalty: float, start: Tensor) -> Tensor:
        solution = start.clone().requires_grad_()
        optimizer = torch.optim.LBFGS(
            [solution], max_iter=_MOST_ITERATIONS, history_size=10, tolerance_change=1e-7, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            size = penalty * solution[:, :-1].square().sum() + _BIAS_PENALTY * solution[:, -1].square().sum()
            total = self.mean_loss(solution) + size / (2 * len(self.targets))
            total.backward()
            return total.detach()

        optimizer.step(objective)
        return solution.detach()


def _cross_validate(problem: _Problem, random: np.random.Generator) -> float | None:
    """The penalty with the least held-out loss. None where the samples are too few, or it would take too long."""
    samples = len(problem.targets)
    if samples < _FEWEST_TO_VALIDATE or problem.features.numel() * problem.outputs > _MOST_PRODUCTS_TO_VALIDATE:
        return None
    fold_of = torch.empty(samples, dtype=torch.int64)
    fold_of[_by_class(problem.targets, random)] = torch.arange(samples) % _FOLDS
    folds = [(problem.part(fold_of != fold), problem.part(fold_of == fold, views=1)) for fold in range(_FOLDS)]
    solutions = [problem.zeros()] * _FOLDS
    best, least_loss = None, math.inf
    with progress("fitting the head", len(_PENALTIES)) as advance_to:
        for tried, penalty in enumerate(_PENALTIES, start=1):
            solutions = [kept.solve(penalty, start) for (kept, _), start in zip(folds, solutions, strict=True)]
            loss = sum(float(held.mean_loss(solution)) for (_, held), solution in zip(folds, solutions, strict=True))
            if not loss < least_loss:
                break
            best, least_loss = penalty, loss
            advance_to(tried)
    return best


def _by_class(targets: Tensor, random: np.random.Generator) -> np.ndarray:
    """The rows in a random order, but with each class together, so that every nth one is a fair sample."""
    order = random.permutation(len(targets))
    return order if targets.dim() > 1 else order[np.argsort(targets.numpy()[order], kind="stable")]


def _choose_rows(targets: Tensor, random: np.random.Generator) -> np.ndarray:
    """All, or a share of each class that leaves none out."""
    if len(targets) <= _MOST_SAMPLES:
        return np.arange(len(targets))
    order = _by_class(targets, random)
    places = np.arange(_MOST_SAMPLES) * len(order) // _MOST_SAMPLES
    if targets.dim() == 1:
        classes = targets.numpy()[order]
        places = np.union1d(places, np.searchsorted(classes, np.setdiff1d(classes, classes[places])))
    return np.sort(order[places])


def _batches(
    inputs: Callable[[np.ndarray], Tensor], rows: np.ndarray, views: int, random: np.random.Generator
) -> Iterator[Tensor]:
    """The samples as they are, and then in random crops."""
    for view in range(views):
        for start in range(0, len(rows), _BATCH_SIZE):
            batch = inputs(rows[start : start + _BATCH_SIZE])
            yield torch.cat([_cropped(picture, random) for picture in batch.split(1)]) if view else batch


def _cropped(picture: Tensor, random: np.random.Generator) -> Tensor:
    sides, share = picture.shape[2:], random.uniform(*_CROPPED_SIDES)
    for axis, side in enumerate(sides, start=2):
        kept = math.ceil(share * side)
        picture = picture.narrow(axis, int(random.integers(side - kept + 1)), kept)
    enlarged: Tensor = F.interpolate(picture, sides, mode="bilinear")
    return enlarged


def _features(model: nn.Module, batches: Iterator[Tensor], count: int, device: torch.device) -> Tensor:
    """What the last layers receive, side by side, with a row for each picture."""
    layers, forward, found = output_layers(model), on_engine(model), []
    received: dict[nn.Module, Tensor] = {}
    with ExitStack() as stack:
        stack.callback(model.to, layers[0].weight.device)
        model.to(device)
        advance_to = stack.enter_context(progress(f"looking at {count:,} pictures", count))
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda last, given: received.update({last: given[0]})))
        with model_mode(model, training=False), torch.no_grad(), arithmetic.fast():
            for batch in batches:
                forward(batch.to(device))
                found.append(torch.cat([_pooled(layer, received[layer]) for layer in layers], 1).float().cpu())
                advance_to(sum(map(len, found)))
    return torch.cat(found)


def _pooled(layer: nn.Module, features: Tensor) -> Tensor:
    """Some models average over the positions only after the last layer, which comes to the same."""
    channels_first = features if isinstance(layer, nn.Conv2d) else features.movedim(-1, 1)
    return channels_first.reshape(*channels_first.shape[:2], -1).mean(2)


def _centre_and_scale(features: Tensor) -> tuple[Tensor, Tensor]:
    """Halfway to standardising each feature: doing so fully would blow up those that these photos hardly excite."""
    variance = features.var(0, correction=0)
    blended = (variance + variance.mean()) / 2
    is_constant = variance.sum() <= 1e-10 * features.square().mean(0).sum()
    return features.mean(0), torch.ones_like(variance) if is_constant else (blended * len(variance)).sqrt()


@torch.no_grad()
def _write(model: nn.Module, weight: Tensor, bias: Tensor) -> None:
    layers = output_layers(model)
    for layer, own in zip(layers, weight.split([layer.weight.shape[1] for layer in layers], 1), strict=True):
        layer.weight.copy_(own.reshape(layer.weight.shape) * len(layers))
        if layer.bias is not None:
            layer.bias.copy_(bias)
