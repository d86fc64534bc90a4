"""Solving for the head of a network of fixed features, by ridge regression."""

import logging

import torch
import torch.nn.functional as F
from torch import Tensor

from fulltilt.data.samples import Samples
from fulltilt.engine.accelerate import on_engine
from fulltilt.errors import InputError
from fulltilt.kinds.networks import FixedBody
from fulltilt.progress import progress
from fulltilt.tasks.task import Task
from fulltilt.training.step.losses import Loss, setting_of

logger = logging.getLogger(__name__)

MOST_SAMPLES = 10_000  # the work grows with their cube
_PENALTIES = torch.logspace(-4, 1, 11, dtype=torch.float64)  # for features whose variances add up to 1
_UNPENALISED = 1e8  # the variance of a constant feature, which makes the intercept free
_VALUES_IN_BATCH = 20_000


@torch.no_grad()
def fit_ridge(model: FixedBody, task: Task, train: Samples, loss: Loss) -> None:
    """Leaving each sample out in turn chooses the penalty, and turns the fitted values into calibrated scores."""
    if len(train) > MOST_SAMPLES:
        raise InputError(
            f"{train.source} has more than the {MOST_SAMPLES:,} samples that a head can be solved for. Drop --model."
        )
    features = _features(model, task, train)
    variances = features.var(0, correction=0)
    model.centre.copy_(features.mean(0))
    padded = variances + variances.median() / 10 + 1e-10  # so that a feature which hardly varies is not blown up
    model.scale.copy_((padded * len(padded)).rsqrt())
    features = features.sub_(model.centre).mul_(model.scale)
    targets = torch.from_numpy(task.objective.targets_of(train))
    wanted = (F.one_hot(targets, len(task.labels)) if targets.dim() == 1 else targets).double()
    penalty, coefficients, left_out = ridge((features @ features.T).double(), wanted - wanted.mean(0))
    weight, bias = coefficients.T.float() @ features, wanted.mean(0).float()
    if task.objective.name != "regression":
        # Scores are 0 where a tag is as likely as not. With --balance, that is at its share of the samples.
        is_balanced = any(setting_of(loss, name) is not None for name in ("weight", "pos_weight"))
        bias = 0 * bias if is_balanced else bias - 0.5
        sharpness = 1 / task.objective.calibrated(left_out.float() + bias, targets, loss).temperature  # type: ignore[attr-defined]
        weight, bias = sharpness * weight, sharpness * bias
    model.head.weight.copy_(weight)
    model.head.bias.copy_(bias)
    logger.info(f"Fitted: the last layer, to {features.shape[1]:,} fixed features, with a penalty of {penalty:.2g}")


def ridge(gram: Tensor, targets: Tensor) -> tuple[float, Tensor, Tensor]:
    """The best penalty, each sample's coefficients, and what is predicted for a sample that is left out.

    The features and the targets are centred. One decomposition serves every penalty (Rifkin and Lippert, 2007).
    """
    eigenvalues, vectors = torch.linalg.eigh(gram + _UNPENALISED / len(gram))
    projected, squares, solutions = vectors.T @ targets, vectors.square(), []
    for penalty in _PENALTIES.tolist():
        inverses = 1 / (eigenvalues.clamp(min=0) + penalty)
        coefficients = vectors @ (inverses[:, None] * projected)
        errors = coefficients / (squares @ inverses)[:, None]
        solutions.append((float(errors.square().sum()), penalty, coefficients, targets - errors))
    return min(solutions, key=lambda each: each[0])[1:]


def _features(model: FixedBody, task: Task, train: Samples) -> Tensor:
    size, forward = max(1, min(32, _VALUES_IN_BATCH // task.input_shape[-1])), on_engine(model, model.features)
    features = torch.empty(len(train), len(model.centre))
    with progress(f"fitting the head to {len(train):,} samples", len(train)) as advance_to:
        for start in range(0, len(train), size):
            features[start : start + size] = forward(task.prepare(train.take(slice(start, start + size))))
            advance_to(start + size)
    return features
