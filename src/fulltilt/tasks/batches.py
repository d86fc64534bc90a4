"""Turns stored samples into the batches that the loop takes."""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from fulltilt.data.samples import Samples
from fulltilt.kinds.augmentation import Augmentation
from fulltilt.tasks.task import Task
from fulltilt.training.batches.batch import Batch
from fulltilt.training.batches.fingerprints import Fingerprint, checksum, checksum_of_rows, rough_sums
from fulltilt.training.batches.order import Indices
from fulltilt.training.batches.sources import GatheredSource, Source

_AUGMENTATION_STREAM = 1  # keeps these draws apart from those that order the samples
_MOST_VALUES_AT_ONCE = 1_000_000  # a smaller set is prepared an epoch at a time, since its steps are so short
_VALUES_IN_CHUNK = 1 << 23
_COMPACT_TYPES = (np.uint8, np.int8, np.int16, np.float16)


class SampleSource(GatheredSource):
    samples: int
    targets: Tensor

    def __init__(self, task: Task, samples: Samples, augmentation: Augmentation | None = None, seed: int = 0) -> None:
        self.samples, self.targets = len(samples), torch.from_numpy(task.objective.targets_of(samples))
        self._task, self._samples, self.augmentation, self._seed = task, samples, augmentation, seed
        self._standardise = task.standardise
        self._epoch, self._draws = -1, torch.empty(0)
        self._stored: Tensor | None = None  # the samples as they were read, if a device keeps them
        self._prepared: Tensor | None = None  # as the model takes them in this epoch
        if len(samples) * math.prod(task.input_shape) <= _MOST_VALUES_AT_ONCE:
            self._prepared = torch.zeros(len(samples), *task.input_shape, dtype=torch.float32)

    def gather(self, indices: Indices, epoch: int) -> tuple[Tensor, Tensor]:
        if epoch != self._epoch:
            self._start(epoch)
        rows = torch.from_numpy(indices).to(self.targets.device, non_blocking=True)
        inputs = self._inputs(rows) if self._prepared is None else self._prepared.index_select(0, rows)
        return inputs, self.targets.index_select(0, rows)

    def resident(self, device: torch.device, most_bytes: int) -> Source | None:
        """The device standardises and augments them: an epoch at a time if that fits too, or else each batch."""
        shape, dtype = (self.samples, *self._task.input_shape), self._compact(slice(1)).dtype
        if math.prod(shape) * dtype.itemsize > most_bytes:
            return None
        twin = copy.copy(self)
        twin.targets, twin._standardise, twin._epoch = self.targets.to(device), self._standardise.to(device), -1
        twin._stored, twin._prepared = torch.empty(shape, dtype=dtype, device=device), None
        for chunk in self._chunks():
            twin._stored[chunk] = self._compact(chunk)
        if math.prod(shape) * (dtype.itemsize + torch.float32.itemsize) <= most_bytes:
            twin._prepared = torch.empty(shape, dtype=torch.float32, device=device)
        return twin

    def fingerprint(self, preview: Batch) -> Fingerprint:
        found: Fingerprint = {"labels": checksum(self.targets)}
        if self._task.kind == "audio":  # spectrograms round differently on other processors
            return found | {"inputs": rough_sums(preview.inputs)}
        return found | {
            "inputs": checksum_of_rows(lambda rows: torch.from_numpy(self._samples.take(rows)), self.samples)
        }

    def _start(self, epoch: int) -> None:
        is_prepared, device = self._epoch > 0 and not self.augmentation, self.targets.device
        self._epoch = -1  # until all is done, since a step that runs out of memory is tried again
        if self.augmentation:
            random = np.random.default_rng([self._seed, epoch, _AUGMENTATION_STREAM])
            draws = random.random((self.samples, self.augmentation.draws), np.float32)
            self._draws = torch.from_numpy(draws).to(device, non_blocking=True)
        if self._prepared is not None and not is_prepared:
            rows = torch.arange(self.samples, device=device)
            for chunk in self._chunks():
                self._prepared[chunk] = self._inputs(rows[chunk])
        self._epoch = epoch

    def _inputs(self, rows: Tensor) -> Tensor:
        if self._stored is None:
            inputs = self._task.prepare(self._samples.take(rows.numpy()))
        else:
            inputs = self._standardise(self._stored.index_select(0, rows).float())
        return self.augmentation.apply(inputs, self._draws.index_select(0, rows)) if self.augmentation else inputs

    def _compact(self, chunk: slice) -> Tensor:
        """In their own type, if that is smaller than float32 and every device has it."""
        values = self._samples.take(chunk)
        return torch.from_numpy(values if values.dtype in _COMPACT_TYPES else values.astype(np.float32))

    def _chunks(self) -> list[slice]:
        rows = max(1, _VALUES_IN_CHUNK // math.prod(self._task.input_shape))
        return [slice(start, start + rows) for start in range(0, self.samples, rows)]
