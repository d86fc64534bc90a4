"""Brings batches to the device, in the types that the model and PyTorch's losses take."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulltilt.engine.nested import leaves_of, map_leaves
from fulltilt.training.batches.batch import Batch
from fulltilt.training.batches.collating import Rows
from fulltilt.training.batches.data import Data
from fulltilt.training.batches.loading import Loader, Wanted
from fulltilt.training.batches.order import Position, Request
from fulltilt.training.batches.sources import Source

# Training and validation each have a feeder, and the activations need the rest.
RESIDENT_SHARE = 0.1


class _Prefetched(NamedTuple):
    position: Position
    parts: list[range]
    batches: list[Batch]


class Feeder:
    """On a CUDA device a small data set stays there, and a large one is copied while the step before runs."""

    def __init__(self, data: Data, device: torch.device, dtype: torch.dtype, knows_next: bool = True) -> None:
        self.data, self.device, self.dtype, self._knows_next = data, device, dtype, knows_next
        self._is_cpu, self._ready_types = device.type == "cpu", {dtype, torch.int64}
        self.seconds = 0.0  # in loading
        resident = _resident(data.source, device)
        self._loader = Loader(data if resident is None else replace(data, source=resident), knows_next)
        self._previewer = self._loader if resident is None else Loader(data, False)
        self._copier = _SideStream(device) if device.type == "cuda" and resident is None else None
        self._ahead: _Prefetched | None = None

    def load(self, position: Position, wanted: Wanted) -> list[Batch]:
        """The wanted parts of a batch. Pass each to `place` when its turn comes, so that the device holds only one."""
        ahead, self._ahead, started = self._ahead, None, time.perf_counter()
        if self._copier is None:
            batches = self._loader.load(position, wanted)
        else:
            if ahead is None or ahead[:2] != (position, wanted(position)):
                ahead = self._start_copy(self._copier, position, wanted)
            batches = [self._copier.finish(ahead.batches[0]), *ahead.batches[1:]]
        self.seconds += time.perf_counter() - started
        return batches

    def prefetch(self, position: Position | None, wanted: Wanted) -> None:
        """A hint that `load` is next called with these arguments. It may load them now, on this thread."""
        if self._copier is not None and self._knows_next and position is not None and wanted(position):
            self._ahead = self._start_copy(self._copier, position, wanted)

    def preview(self, request: Request, parts: Sequence[Rows]) -> list[Batch]:
        """As they were loaded, and not yet placed."""
        return self._previewer.preview(request, parts)

    def place(self, batch: Batch) -> Batch:
        x, y = batch.inputs, batch.targets
        if type(x) is type(y) is Tensor:  # a small model's step has no time for more
            is_ready = self._is_cpu and x.is_cpu and y.is_cpu and {x.dtype, y.dtype} <= self._ready_types
            return batch if is_ready else Batch(self._input(x), self._target(y), batch.size, batch.is_collated_apart)
        targets = map_leaves(self._target, batch.targets)
        labels = batch.targets if isinstance(batch.inputs, Mapping) else object()  # among a model's keywords
        inputs = map_leaves(lambda value: targets if value is labels else self._input(value), batch.inputs)
        return Batch(inputs, targets, batch.size, batch.is_collated_apart)

    def unrounded_targets(self, batch: Batch) -> Any:
        """For metrics, which should not suffer from a model's half precision."""
        dtype = torch.promote_types(self.dtype, torch.float32)

        def unrounded(value: Any) -> Any:
            return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else self._target(value)

        return map_leaves(unrounded, batch.targets)

    def close(self) -> None:
        self._loader.close()
        self.data.order.close()
        self.data.order.listeners.restore()

    def _start_copy(self, copier: "_SideStream", position: Position, wanted: Wanted) -> _Prefetched:
        first, *others = self._loader.load(position, wanted)
        return _Prefetched(position, wanted(position), [copier.start(first), *others])

    def _input(self, value: Any) -> Any:
        """NumPy's float64 is not a type that models take."""
        if isinstance(value, Tensor):
            dtype = self.dtype if value.is_floating_point() else None
            return value.to(self.device, dtype, non_blocking=self.device.type == "cuda")
        return value.to(self.device) if hasattr(value, "to") else value  # such as a packed sequence or a graph

    def _target(self, value: Any) -> Any:
        """Nor is int32 one that losses take."""
        value = self._input(value)
        is_exact = isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())
        return value.long() if is_exact and value.dtype != torch.bool else value


def _resident(source: Source, device: torch.device) -> Source | None:
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):  # the device has no memory of its own
        return None
    free_bytes, _ = module.mem_get_info(device)
    try:
        return source.resident(device, int(RESIDENT_SHARE * free_bytes))
    except torch.OutOfMemoryError:  # another process took it meanwhile, or this one has a quota
        return None


class _SideStream:
    """Copies from pinned memory, beside the stream that computes."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def start(self, batch: Batch) -> Batch:
        def copy(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided):
                return value
            # PyTorch keeps pinned memory from reuse until the copy has ended.
            return value.contiguous().pin_memory().to(self._device, non_blocking=True)

        with torch.cuda.stream(self._stream):
            return replace(batch, inputs=map_leaves(copy, batch.inputs), targets=map_leaves(copy, batch.targets))

    def finish(self, batch: Batch) -> Batch:
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(self._stream)
        for value in leaves_of([batch.inputs, batch.targets]):
            if isinstance(value, Tensor) and value.is_cuda and value.layout == torch.strided:
                value.record_stream(computing)  # or its memory could take the next batch while the step still reads it
        return batch
