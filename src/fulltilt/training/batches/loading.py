"""Loads a source's batches: on the spot, or ahead of the step in loader processes."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fulltilt.engine import internals
from fulltilt.errors import FulltiltError
from fulltilt.training.batches import forking
from fulltilt.training.batches.batch import Batch
from fulltilt.training.batches.collating import Rows
from fulltilt.training.batches.data import Data
from fulltilt.training.batches.order import Position, Request, walk
from fulltilt.training.batches.processes import LoaderSettings, StandIn, iterating, start
from fulltilt.training.batches.sources import DatasetSource, Source

Wanted = Callable[[Position], list[range]]  # the parts of a batch that this worker needs, if any
Task = tuple[Request, Sequence[Rows]]

# Processes pay for a Dataset that takes at least this long: for a batch, for an epoch, and as a share of the time.
# Starting them costs about 0.3 s in each epoch, mostly for the pages that the next step has to copy.
_SLOW_BATCH_SECONDS, _SLOW_EPOCH_SECONDS, _SLOW_SHARE = 0.002, 1.0, 0.1
_TIMED_BATCHES = 3
_MOST_PROCESSES = 16


class Loader:
    """A sample is the same wherever it is loaded, so when processes take over changes nothing but the speed."""

    def __init__(self, data: Data, cores: int) -> None:
        self._source, self._batches_per_epoch, self._cores = data.source, data.order.steps_per_epoch or 0, cores
        self._settings = data.processes if data.processes and data.processes.num_workers else None
        self._is_our_choice = data.processes is None
        self._is_timing = self._is_our_choice and isinstance(data.source, DatasetSource) and cores > 0
        self._timings: deque[tuple[float, float]] = deque(maxlen=_TIMED_BATCHES)  # loading, and the work before it
        self._loaded_at = 0.0
        self._pipeline: _Pipeline | None = None

    def load(self, position: Position, wanted: Wanted) -> list[Batch]:
        if self._settings is None or not self._cores:
            task = position.request, wanted(position)
            return self._load_and_time(task) if self._is_timing else self._source.load(*task)
        try:
            self._pipeline = self._pipeline or _Pipeline(self._source, self._settings)
            return self._pipeline.load(position, wanted)
        except Exception as error:
            self.close()
            if isinstance(error, FulltiltError) or not self._is_our_choice:
                raise
        self._settings = None  # if the fault is the Dataset's, it now raises its own exception
        return self.load(position, wanted)

    def preview(self, request: Request, parts: Sequence[Rows]) -> list[Batch]:
        """Not in this process, if the user's loader never would: a file that it opened would be shared by all."""
        if self._settings is None:
            return self._source.preview(request, parts)
        return _in_one_process(self._source, self._settings, (request, parts))

    def close(self) -> None:
        if self._pipeline is not None:
            self._pipeline.close()
        self._pipeline = None

    def _load_and_time(self, task: Task) -> list[Batch]:
        if processes := self._useful_processes():
            self._is_timing = False
            elsewhere = partial(_in_one_process, self._source, LoaderSettings(1, timeout=10), task)
            batches, is_safe = forking.load_and_judge(self._source, task, elsewhere, processes)
            self._settings = LoaderSettings(processes) if is_safe else None
            return batches
        started = time.perf_counter()
        batches = self._source.load(*task)
        if task[0].start and self._loaded_at:  # before an epoch's first batch comes other work
            self._timings.append((time.perf_counter() - started, started - self._loaded_at))
        self._loaded_at = time.perf_counter()
        return batches

    def _useful_processes(self) -> int:
        if len(self._timings) < _TIMED_BATCHES:
            return 0
        loading, working = map(min, zip(*self._timings, strict=True))
        is_slow = loading >= max(_SLOW_BATCH_SECONDS, _SLOW_SHARE * working)
        if not is_slow or loading * self._batches_per_epoch < _SLOW_EPOCH_SECONDS:
            return 0
        return min(self._cores, _MOST_PROCESSES, math.ceil(loading / max(working, 1e-6)) + 1)


class _Pipeline:
    """Processes that load the rest of an epoch. Unless persistent, each epoch has new ones, which see any changes."""

    def __init__(self, source: Source, settings: LoaderSettings) -> None:
        self._is_persistent = settings.persistent_workers
        self._loader = _loader_of(source, settings, self, persistent_workers=self._is_persistent)
        self._tasks: Iterator[Task] = iter(())
        self._under_way: deque[tuple[Position, list[range]]] = deque()
        self._results: Iterator[list[Batch]] | None = None

    def __iter__(self) -> Iterator[Task]:
        return self._tasks

    def load(self, position: Position, wanted: Wanted) -> list[Batch]:
        if self._results is None or not self._under_way or self._under_way[0] != (position, wanted(position)):
            if not self._is_persistent:
                self.close()
            self._under_way, self._tasks = deque(), self._tasks_from(position, wanted)
            self._results = start(self._loader)
        batches = next(self._results)
        self._under_way.popleft()
        return batches

    def close(self) -> None:
        internals.stop_loader_processes(self._results)
        self._results = None

    def _tasks_from(self, position: Position, wanted: Wanted) -> Iterator[Task]:
        positions = walk(position)
        del position  # or every batch since would be kept
        for position in positions:
            if parts := wanted(position):
                self._under_way.append((position, parts))
                yield position.request, parts


def _loader_of(source: Source, settings: LoaderSettings, tasks: Any, **options: Any) -> Any:
    dataset = StandIn(partial(_load, source), getattr(source, "dataset", None))
    return settings.loader(dataset, _as_it_is, sampler=tasks, batch_size=None, generator=torch.Generator(), **options)


def _in_one_process(source: Source, settings: LoaderSettings, task: Task) -> list[Batch]:
    with iterating(_loader_of(source, replace(settings, num_workers=1), [task])) as results:
        batches: list[Batch] = next(results)
    return batches


def _load(source: Source, task: Task) -> list[Batch]:
    return source.load(*task)


def _as_it_is(value: Any) -> Any:
    return value
