"""Numbers are read several at a time. Each reading idles an accelerator, and reporting it outlasts a small step."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

Number = Tensor | float

_SECONDS_UNREAD = 0.1  # so that progress, Ctrl-C and a time limit are no later than this


def read_numbers(numbers: Sequence[Number]) -> list[float]:
    """With one copy from the device for each type among them."""
    values, unread = [0.0] * len(numbers), defaultdict[object, dict[int, Tensor]](dict)
    for place, number in enumerate(numbers):
        if isinstance(number, Tensor) and not number.is_cpu:
            unread[number.device, number.dtype][place] = number.reshape(()) if number.dim() else number
        else:
            values[place] = float(number)
    for alike in unread.values():
        for place, value in zip(alike, torch.stack(list(alike.values())).tolist(), strict=True):
            values[place] = float(value)
    return values


class UnreadLosses:
    def __init__(self) -> None:
        self._losses: list[Number] = []
        self._most, self._started = 1, time.perf_counter()

    def __len__(self) -> int:
        return len(self._losses)

    def add(self, loss: Number) -> bool:
        """False if it is on the CPU and not finite."""
        # A model that torch.compile replays writes its next loss over this one.
        self._losses.append(loss := loss.clone() if isinstance(loss, Tensor) and not loss.is_cpu else float(loss))
        return isinstance(loss, Tensor) or math.isfinite(loss)

    def is_full_with_one_more(self) -> bool:
        """It goes by the pace of the last group, since the host's clock cannot tell how far behind the device is."""
        return len(self._losses) + 1 >= self._most

    def read(self) -> list[float]:
        losses, self._losses = read_numbers(self._losses), []
        started, self._started = self._started, time.perf_counter()
        self._most = int(_SECONDS_UNREAD * len(losses) / (self._started - started))
        return losses
