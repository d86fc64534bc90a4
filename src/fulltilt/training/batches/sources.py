"""Where samples come from: arrays or a Dataset, behind one interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fulltilt.engine.nested import cloned, is_array, leaves_of, map_leaves
from fulltilt.errors import InputError, describe
from fulltilt.training.batches.batch import Batch, split
from fulltilt.training.batches.collating import Collator, IndivisibleError, Rows
from fulltilt.training.batches.fingerprints import Fingerprint, checksum, checksum_of_rows, rough_sums
from fulltilt.training.batches.order import Indices, Request
from fulltilt.training.batches.samplers import length_of
from fulltilt.training.runtime import derived_seed, reseed


class Source(ABC):
    samples: int | None
    targets: Tensor | None = None  # all of them, where they can be had without loading every sample
    has_fixed_shapes = True  # whether every sample of a batch has the shape that it had alone

    @abstractmethod
    def load(self, request: Request, parts: Sequence[Rows]) -> list[Batch]:
        """A batch for each part, which lists rows of the request."""

    def preview(self, request: Request, parts: Sequence[Rows]) -> list[Batch]:
        """As `load`, ahead of the batch's time."""
        return self.load(request, parts)

    def forget_previews(self) -> None:  # noqa: B027
        """Make the next preview load its samples again."""

    def resident(self, device: torch.device, most_bytes: int) -> "Source | None":
        """The same samples kept on `device`, if they can be and take at most this much of its memory."""
        return None

    def fingerprint(self, preview: Batch) -> Fingerprint:
        """Differs for other data. It goes by the preview where reading all samples would take long."""
        shape = str(tuple(preview.inputs.shape[1:])) if isinstance(preview.inputs, Tensor) else ""
        found: Fingerprint = {"input shape": shape} if self.has_fixed_shapes else {}
        return found | {"inputs": _rough_sums(preview.inputs), "targets": _rough_sums(preview.targets)}


class GatheredSource(Source):
    """Makes a whole batch at once from its indices."""

    @abstractmethod
    def gather(self, indices: Indices, epoch: int) -> tuple[Any, Any]:
        """The inputs and the targets. The epoch may seed an augmentation."""

    def load(self, request: Request, parts: Sequence[Rows]) -> list[Batch]:
        batches = []
        for rows in parts:
            indices = request.keys[slice(rows.start, rows.stop) if isinstance(rows, range) else rows]
            batches.append(Batch(*self.gather(indices, request.epoch), len(rows)))
        return batches


class ArraySource(GatheredSource):
    """`columns` is shaped like one sample, with an array of all samples in each place."""

    samples: int

    def __init__(self, columns: Any, name: str = "train", has_own_loss: bool = False) -> None:
        self._columns, self._role = columns, (name, has_own_loss)
        is_pair = type(columns) in (tuple, list) and len(columns) == 2 and not has_own_loss
        self._is_plain_pair = is_pair and all(is_array(each) and getattr(each, "is_cpu", True) for each in columns)
        self.samples = len(leaves_of(columns)[0])
        _, targets = split(columns, name, has_own_loss)
        if is_array(targets) and not has_own_loss:
            self.targets = _gather(targets, np.arange(self.samples))

    def gather(self, indices: Indices, epoch: int) -> tuple[Any, Any]:
        if self._is_plain_pair:  # a small model's step has no time for more
            return _gather(self._columns[0], indices), _gather(self._columns[1], indices)
        sent = cache(partial(torch.from_numpy(indices).to, non_blocking=True))
        return split(map_leaves(lambda each: _gather(each, indices, sent), self._columns), *self._role)

    def resident(self, device: torch.device, most_bytes: int) -> Source | None:
        # A sparse tensor is small, and has no nbytes.
        dense = [values for values in leaves_of(self._columns) if not getattr(values, "is_sparse", False)]
        if sum(values.nbytes for values in dense) > most_bytes:
            return None

        def moved(values: Any) -> Tensor:
            return (values if isinstance(values, Tensor) else _gather(values, np.arange(self.samples))).to(device)

        return ArraySource(map_leaves(moved, self._columns), *self._role)

    def fingerprint(self, preview: Batch) -> Fingerprint:
        def of_column(values: Any) -> str:
            return checksum_of_rows(lambda rows: _gather(values, rows).to_dense(), self.samples)

        columns = leaves_of(self._columns)
        if self.targets is None:
            return {"inputs": ", ".join(map(of_column, columns))}
        return {"inputs": ", ".join(map(of_column, columns[:-1])), "targets": checksum(self.targets)}


class TensorDatasetSource(ArraySource):
    """It follows the Dataset when a callback gives that other tensors."""

    def __init__(self, dataset: Any, name: str, has_own_loss: bool) -> None:
        super().__init__(dataset.tensors, name, has_own_loss)
        self._dataset = dataset

    def gather(self, indices: Indices, epoch: int) -> tuple[Any, Any]:
        if self._dataset.tensors is not self._columns:
            _require_same_length(self._dataset, self.samples, self._role[0])
            self._columns = self._dataset.tensors
        return super().gather(indices, epoch)


class DatasetSource(Source):
    """Loads the samples of a map-style Dataset one by one, and collates them.

    What a sample draws from the global generators follows from the seed, the epoch and the sample alone. Where a
    sampler may `repeat` a sample, its place in the epoch counts in place of its index.
    """

    def __init__(
        self, dataset: Any, name: str, seed: int, has_own_loss: bool, collate: Any = None, repeats: bool = False
    ) -> None:
        self.dataset, self._name, self._has_own_loss, self._repeats = dataset, name, has_own_loss, repeats
        self.samples, self._collate = length_of(dataset), Collator(collate, name)
        self.has_fixed_shapes = self._collate.is_default
        self._first_seed = derived_seed(seed, name)
        self._previewed: dict[int, Any] = {}  # by their seeds, so that none is loaded twice

    def load(self, request: Request, parts: Sequence[Rows]) -> list[Batch]:
        if not self._repeats:  # there is no sampler that would follow it
            _require_same_length(self.dataset, self.samples, self._name)
        return self._batches(request, parts, self._samples(request, parts))

    def preview(self, request: Request, parts: Sequence[Rows]) -> list[Batch]:
        samples, seeds = self._samples(request, parts), self._seeds(request)
        self._previewed |= {seeds[row]: sample for row, sample in samples.items()}
        return self._batches(request, parts, cloned(samples))  # a collate_fn or the model may change them in place

    def forget_previews(self) -> None:
        self._previewed = {}

    def _seeds(self, request: Request) -> Sequence[int]:
        if self._repeats:
            first = derived_seed(self._first_seed, request.epoch) + request.start
            return range(first, first + len(request))
        return list((request.keys + self._first_seed + request.epoch * (self.samples or 0)).tolist())

    def _samples(self, request: Request, parts: Sequence[Rows]) -> dict[int, Any]:
        """By row. A collate_fn needs those of the whole batch."""
        keys, seeds = request.keys if isinstance(request.keys, list) else request.keys.tolist(), self._seeds(request)
        samples = {}
        for row in sorted(set().union(*parts)) if self._collate.is_default else range(len(request)):
            if seeds[row] in self._previewed:
                samples[row] = self._previewed.pop(seeds[row])
            else:
                reseed(seeds[row])
                samples[row] = self.dataset[keys[row]]
        return samples

    def _batches(self, request: Request, parts: Sequence[Rows], samples: dict[int, Any]) -> list[Batch]:
        def batch(values: Any, rows: Rows, is_apart: bool = False) -> Batch:
            return Batch(*split(values, self._name, self._has_own_loss), len(rows), is_apart)

        def collated(rows: Rows) -> Any:
            return self._collate([samples[row] for row in rows], to_divide=False).values

        if self._collate.is_default:
            return [batch(collated(rows), rows) for rows in parts]
        reseed(derived_seed(self._first_seed, "collate", request.epoch, request.start))
        whole = self._collate(list(samples.values()), to_divide=list(parts) != [range(len(request))])
        try:
            return [batch(whole.rows(rows), rows) for rows in parts]
        except IndivisibleError:
            pass
        try:
            return [batch(collated(rows), rows, is_apart=True) for rows in parts]
        except Exception as error:
            raise InputError(
                f"The collate_fn of `{self._name}` gave no row for each sample, and it fails on a part of the batch "
                f"({describe(error)}). Let the Dataset replace its bad samples, or use one worker and no micro-batches."
            ) from error


def _require_same_length(dataset: Any, samples: int | None, name: str) -> None:
    if len(dataset) != samples:
        raise InputError(
            f"`{name}` had {samples:,} samples, and now has {len(dataset):,}. "
            "To change their number during training, pass a DataLoader over a Dataset class of your own."
        )


def _gather(values: Any, indices: Indices, sent: Callable[[torch.device], Tensor] | None = None) -> Tensor:
    """`sent` gives the indices on a device."""
    if isinstance(values, Tensor):
        rows = torch.from_numpy(indices) if values.is_cpu else (sent or torch.from_numpy(indices).to)(values.device)
        return (values.detach() if values.requires_grad else values).index_select(0, rows)
    return torch.from_numpy(np.ascontiguousarray(values[indices], values.dtype.newbyteorder("=")))


def _rough_sums(value: Any) -> list[float]:
    sums = [rough_sums(leaf.to_dense()) for leaf in leaves_of(value) if isinstance(leaf, Tensor)]
    return [sum(pair[side] for pair in sums) for side in range(2)]
