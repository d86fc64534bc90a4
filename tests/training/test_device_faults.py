"""Failures of an all-reduce that the host does not wait for, and so has to look for."""

import queue
import types

import pytest
import torch

from fulltilt.errors import WorkerError
from fulltilt.training.workers.placement import Ranks
from fulltilt.training.workers.process_group import ProcessGroup
from fulltilt.training.workers.watchdog import Watchdog


def group_on_a_device(watchdog, **backends):
    """Its one peer always says the same as it does."""

    def allgather(received, sent):
        for row in received[0]:
            row.copy_(sent[0])
        return types.SimpleNamespace(is_completed=lambda: True, wait=lambda: None)

    host = types.SimpleNamespace(allgather=allgather)
    return ProcessGroup(Ranks(0, 2), torch.device("meta"), types.SimpleNamespace(host=host, **backends), watchdog)


def test_the_watchdog_notices_a_stuck_all_reduce_that_the_host_has_gone_past(monkeypatch):
    monkeypatch.setenv("FULLTILT_TIMEOUT", "0.2")
    watchdog, failures, outcomes = Watchdog(), queue.Queue(), iter([True, False])

    def allreduce(_):
        is_completed = next(outcomes)
        return types.SimpleNamespace(is_completed=lambda: is_completed, wait=lambda: None)

    group = group_on_a_device(watchdog, bulk=types.SimpleNamespace(allreduce=allreduce))
    watchdog.start(failures.put)
    group.all_reduce_tensor(torch.empty(3, device="meta"))
    with pytest.raises(queue.Empty):
        failures.get(timeout=0.6)
    group.all_reduce_tensor(torch.empty(3, device="meta"))
    assert "stuck" in str(failures.get(timeout=30))


def test_results_are_refused_once_nccl_has_given_up():
    group_on_a_device(Watchdog(), has_failed=lambda: False).require_intact()
    with pytest.raises(WorkerError, match="between two GPUs"):
        group_on_a_device(Watchdog(), has_failed=lambda: True).require_intact()
