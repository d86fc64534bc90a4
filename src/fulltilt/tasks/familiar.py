"""Whether an input is like the training data, by its Mahalanobis distance in each of two views.

One view is a rough summary of the input, which tells noise and silence. The other is what the network's head is given,
which tells things that the network has no features for.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulltilt.data.samples import Samples
from fulltilt.data.terms import Array
from fulltilt.errors import InputError
from fulltilt.json_files import require_known_format
from fulltilt.tasks.trained_model import TrainedModel
from fulltilt.training.runs.settings import damaged

FAMILIAR_FILE = "familiar.safetensors"
FORMAT_VERSION = 1

_MOST_FEATURES = 64
_FEWEST_SAMPLES, _MOST_SAMPLES, _VALUES = 50, 500, 10_000_000
# The limit is the lesser of these multiples of quantiles. The second keeps a few odd samples from setting it.
_LIMITS = (1.25, 0.99), (2.5, 0.95)


class Familiar:
    """For each view, the mean, and a matrix that maps the familiar inputs into the unit ball."""

    def __init__(self, run: Path) -> None:
        if not (file := run / FAMILIAR_FILE).exists():
            raise InputError(f"--unknown needs {file}, which earlier releases did not store. Train the run again.")
        try:
            with safetensors.safe_open(file, "pt") as stored:
                version = int(stored.metadata()["format_version"])
                self._file, self._tensors = file, {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, OSError, ValueError, TypeError, LookupError) as error:
            raise damaged(file, error) from None
        require_known_format(file, "statistics", version, FORMAT_VERSION)

    def are_unknown(self, trained: TrainedModel, samples: Samples) -> Array:
        found = torch.zeros(len(samples), dtype=torch.bool)
        for name, features in _views(trained, samples).items():
            try:
                distances = ((features - self._tensors[f"{name}.mean"]) @ self._tensors[f"{name}.scaling"]).norm(dim=1)
            except (KeyError, RuntimeError) as error:
                raise damaged(self._file, error) from None
            found |= ~(distances <= 1)
        return found.numpy()


def familiar_as_bytes(trained: TrainedModel, val: Samples | None, train: Samples) -> bytes:
    """Held-out samples come first, since those that the network was trained on look more alike to it."""
    wanted = min(_MOST_SAMPLES, max(_FEWEST_SAMPLES, _VALUES // int(np.prod(trained.task.input_shape))))
    parts = [_views(trained, val.at_most(wanted))] if val else []
    parts += [_views(trained, train.at_most(wanted - len(val or ())))] if len(val or ()) < wanted else []
    tensors = dict[str, Tensor]()
    for name in parts[0]:
        features = torch.cat([part[name] for part in parts]).nan_to_num()
        tensors[f"{name}.mean"] = mean = features.mean(0)
        tensors[f"{name}.scaling"] = _scaling(features - mean, trained.task.learning.slack)
    return safetensors.torch.save(tensors, {"format_version": str(FORMAT_VERSION)})


def _scaling(centred: Tensor, slack: float) -> Tensor:
    """The limit comes from each sample's distance to the others alone, which has a closed form."""
    scatter, growth = centred.T @ centred, len(centred) / max(1, len(centred) - 1)
    variances, directions = torch.linalg.eigh(scatter)
    whitening = directions * (variances.clamp(min=0) + slack * variances.mean() + 1e-8).rsqrt()
    leverages = growth * (centred @ whitening).square().sum(1)
    limit = min(factor * float((growth * leverages / (1 - leverages)).quantile(share)) for factor, share in _LIMITS)
    scaling: Tensor = whitening / max(limit, 1e-8) ** 0.5
    return scaling.contiguous()


def _views(trained: TrainedModel, samples: Samples) -> dict[str, Tensor]:
    batches = list(_views_of_batches(trained, samples))
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def _views_of_batches(trained: TrainedModel, samples: Samples) -> Iterator[dict[str, Tensor]]:
    task, given = trained.task, list[Tensor]()
    layers = (each for each in trained.model.modules() if isinstance(each, nn.Linear))
    with ExitStack() as hooks:
        for head in (each for each in layers if each.out_features == len(task.labels)):
            hooks.enter_context(head.register_forward_pre_hook(lambda _, inputs: given.extend(inputs)))
        for batch in trained.batches(samples):
            given.clear()
            trained.scores_of(batch, samples.source)
            heads = [each[: len(batch)] for each in given if each.dim() == 2 and len(each) == max(2, len(batch))]
            views = {"input": [task.learning.summarise(task.encoding, batch)], "head": heads}
            yield {name: _folded(torch.cat(parts, 1)) for name, parts in views.items() if parts and parts[0].numel()}


def _folded(features: Tensor) -> Tensor:
    """Past the most, features are added up with fixed random signs, which roughly keeps distances."""
    features, count = features.cpu().double(), features.shape[1]
    if count <= _MOST_FEATURES:
        return features
    signs = torch.from_numpy(np.random.RandomState(0).choice([-1.0, 1.0], count))  # NumPy never changes this stream
    return F.pad(features * signs, (0, -count % _MOST_FEATURES)).view(len(features), -1, _MOST_FEATURES).sum(1)
