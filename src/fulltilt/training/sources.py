"""Where batches come from: a pair of arrays or a Dataset, behind one interface."""

from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, TensorDataset, default_collate

from fulltilt.errors import InputError, describe
from fulltilt.training.plan import Indices

Values = Tensor | NDArray[Any]
Data = Dataset[Any] | tuple[Values, Values]
Batch = tuple[Tensor, Tensor]


class Source(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: Indices, epoch: int = 0) -> Batch:
        """The epoch may seed an augmentation."""

    @property
    def targets(self) -> Tensor | None:
        """Every target, where they can be had without loading every sample."""


class ArraySource:
    """Gathers whole batches at once."""

    def __init__(self, inputs: Values, targets: Values) -> None:
        self._inputs = inputs
        self.targets = _gather(targets, np.arange(len(targets)))

    def __len__(self) -> int:
        return len(self._inputs)

    def batch(self, indices: Indices, epoch: int = 0) -> Batch:
        return _gather(self._inputs, indices), _gather(self.targets, indices)


class DatasetSource:
    """Loads the samples of a map-style Dataset one by one, and stacks them."""

    targets = None

    def __init__(self, dataset: Any, name: str) -> None:
        self._dataset = dataset
        self._name = name

    def __len__(self) -> int:
        return len(self._dataset)

    def batch(self, indices: Indices, epoch: int = 0) -> Batch:
        samples = [self._dataset[index] for index in indices.tolist()]
        rule = f"Each sample of `{self._name}` must be an (input, target) pair of tensors, arrays or numbers"
        try:
            batch = default_collate(samples)
        except (TypeError, RuntimeError) as error:
            raise InputError(f"{rule}, all of one shape. {describe(error)}") from error
        match batch:
            case (Tensor() as inputs, Tensor() as targets):
                return inputs, targets
        raise InputError(f"{rule}.")


def as_source(data: Data, name: str) -> Source:
    """Check what the user passed as the argument `name`."""
    source: Source
    match data.tensors if type(data) is TensorDataset else data:
        case (Tensor() | np.ndarray() as inputs, Tensor() | np.ndarray() as targets):
            if len(inputs) != len(targets):
                raise InputError(f"`{name}` has {len(inputs):,} inputs but {len(targets):,} targets. They must match.")
            if any(isinstance(part, np.ndarray) and part.dtype.kind not in "biufc" for part in (inputs, targets)):
                raise InputError(f"`{name}` holds text or objects. Turn them into numbers, such as class indices.")
            source = ArraySource(inputs, targets)
        case _ if _is_map_style(data):
            source = DatasetSource(data, name)
        case _:
            raise InputError(
                f"`{name}` must be a Dataset with a length, or an (inputs, targets) pair of tensors or NumPy arrays; "
                f"this {type(data).__name__} is neither. For a DataLoader, pass its .dataset."
            )
    if len(source) == 0:
        raise InputError(f"`{name}` has no samples.")
    return source


def _is_map_style(data: object) -> bool:
    indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return indexable and not isinstance(data, IterableDataset | tuple | dict | str | Tensor | np.ndarray)


def _gather(values: Values, indices: Indices) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().index_select(0, torch.from_numpy(indices).to(values.device))
    return torch.from_numpy(np.ascontiguousarray(values[indices], values.dtype.newbyteorder("=")))
