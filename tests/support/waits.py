"""Counts the host's waits for a device, step by step."""

import sys
from contextlib import contextmanager
from unittest.mock import patch

import torch

from fulltilt.engine.gpu.recorder import CudaRecorder
from fulltilt.training.loop import Loop
from fulltilt.training.step import late_reading


@contextmanager
def noting_waits(device):
    if device.type == "cuda":
        with CudaRecorder(torch.device("cuda", torch.cuda.current_device())).noting_waits() as waits:
            yield waits
        return
    all_waits, waits = sys.modules["second_device"].waits, []
    before = len(all_waits)
    yield waits
    waits += all_waits[before:]


@contextmanager
def steps_that_wait(device):
    """Their numbers, on a device so quick that time is never the reason to read the losses."""
    numbers, train = [], Loop._train

    def noting_train(loop, steps, flags):
        if steps[-1].number < 10:  # a CUDA graph is recorded in these, which looks for waits itself
            return train(loop, steps, flags)
        with noting_waits(device) as waits:
            train(loop, steps, flags)
        return numbers.extend([steps[-1].number] if waits else [])

    with (
        patch.object(Loop, "_train", noting_train),
        patch.object(late_reading, "_SECONDS_UNREAD", 1e6),
        patch("fulltilt.training.runs.checkpoints.CheckpointClock.is_due", lambda _: False),
    ):
        yield numbers
