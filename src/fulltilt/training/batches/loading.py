"""Loads a source's batches: on the spot, or ahead of the step in loader processes."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fulltilt.engine import internals
from fulltilt.training.batches.batch import Batch
from fulltilt.training.batches.collating import Rows
from fulltilt.training.batches.data import Data
from fulltilt.training.batches.order import Position, Request, walk
from fulltilt.training.batches.processes import LoaderSettings, StandIn, iterating, start
from fulltilt.training.batches.sources import Source

Wanted = Callable[[Position], list[range]]  # the parts of a batch that this worker needs, if any
Task = tuple[Request, Sequence[Rows]]


class Loader:
    """It uses processes only where the user's DataLoader has some, and where it can know the next batch."""

    def __init__(self, data: Data, knows_next: bool) -> None:
        self._source, self._knows_next = data.source, knows_next
        self._settings = data.processes if data.processes and data.processes.num_workers else None
        self._pipeline: _Pipeline | None = None

    def load(self, position: Position, wanted: Wanted) -> list[Batch]:
        if self._settings is None or not self._knows_next:
            return self._source.load(position.request, wanted(position))
        try:
            self._pipeline = self._pipeline or _Pipeline(self._source, self._settings)
            return self._pipeline.load(position, wanted)
        except Exception:
            self.close()
            raise

    def preview(self, request: Request, parts: Sequence[Rows]) -> list[Batch]:
        """Not in this process, if the user's loader never would: a file that it opened would be shared by all."""
        if self._settings is None:
            return self._source.preview(request, parts)
        with iterating(_loader_of(self._source, replace(self._settings, num_workers=1), [(request, parts)])) as results:
            batches: list[Batch] = next(results)
        return batches

    def close(self) -> None:
        if self._pipeline is not None:
            self._pipeline.close()
        self._pipeline = None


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


def _load(source: Source, task: Task) -> list[Batch]:
    return source.load(*task)


def _as_it_is(value: Any) -> Any:
    return value
