"""What every reader returns."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Kind = Literal["image"]


@dataclass(frozen=True)
class Samples:
    """Inputs as they were stored, with the user's own labels. Images are (count, channels, height, width)."""

    inputs: Array
    labels: Array
    source: str  # names the samples in messages

    def __len__(self) -> int:
        return len(self.inputs)

    def select(self, mask: NDArray[np.bool_]) -> Self:
        return replace(self, inputs=self.inputs[mask], labels=self.labels[mask])


@dataclass(frozen=True)
class Splits:
    """A data set, divided as its author divided it."""

    kind: Kind
    train: Samples
    val: Samples | None = None
    test: Samples | None = None
