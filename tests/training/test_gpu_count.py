import math

import pytest
import torch

import fulltilt as ft
from fulltilt.training import fit as fit_module
from fulltilt.training.gpu_count import most_with_enough_work
from fulltilt.training.step.rehearsal import Rehearsal
from fulltilt.training.workers.placement import Placement, Ranks


@pytest.mark.parametrize(
    ("sample_seconds", "rows", "megabytes", "wanted"),
    [(1e-6, 256, 1, 1), (1e-4, 64, 1, 3), (1e-4, 256, 1, 8), (1e-4, 256, 120, 4), (1, 7, 1, 3), (1, 3, 1, 1)],
)
def test_each_gpu_gets_more_work_than_launching_and_exchanging_it(sample_seconds, rows, megabytes, wanted):
    def time_for(samples):
        return 1e-3, max(1e-3, samples * sample_seconds)

    assert most_with_enough_work(time_for, rows, megabytes * 10**6, 8) == wanted


def test_a_shard_that_does_not_fit_is_enough_work():
    assert most_with_enough_work(lambda samples: (1e-3, 1e-3) if samples < 16 else (math.inf,) * 2, 64, 1, 8) == 4


@pytest.mark.parametrize(("enough", "workers", "threads"), [(99, 1, 4), (10, 2, 2)])
def test_fit_starts_only_the_useful_workers_and_says_so(network, points, monkeypatch, caplog, enough, workers, threads):
    found = Placement(Ranks(0, 4, 0, 4), (torch.device("cpu"),) * 4, 1, may_use_fewer=True)
    monkeypatch.setattr(fit_module, "place", lambda *_, **__: found)
    monkeypatch.setattr(Rehearsal, "time_for", lambda _, rows: (1, 2 if rows >= enough else 1))
    seen = []

    class Looks(ft.Callback):
        def on_train_start(self, training):
            seen.append(torch.get_num_threads())

    assert len(ft.fit(network(), points, batch_size=20, callbacks=[Looks()]).losses) == 3
    assert f"Training on {workers} of the 4 GPUs, since a batch of 20 is too little work" in caplog.text
    assert seen == [threads]
