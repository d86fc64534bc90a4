"""The built-in networks for spectrograms."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fulltilt.kinds.image.networks import halving_stages
from fulltilt.kinds.image.quick import Body, zero_head
from fulltilt.kinds.networks import FromData, head, sequence

_LEVELS = 16
_USUAL_PEAK = 2  # in deviations


class QuickAudioCnn(FromData):
    """The body sees a clip relative to its loudest cell, so that it learns each sound once. The head gets the level.

    A sound may come at any moment but not at any pitch, so only time is pooled away.
    """

    def __init__(self, input_shape: tuple[int, ...], outputs: int, *, widths: Sequence[int]) -> None:
        super().__init__()
        self.body = Body(input_shape, widths)
        channels, bands, _ = self.body.output_shape
        self.levels, self.thresholds = zero_head(_LEVELS, outputs), nn.Buffer(torch.zeros(_LEVELS))
        self.head = zero_head(2 * channels * bands, outputs)

    def start_from(self, inputs: Tensor) -> None:
        relative, loudest = _apart(inputs)
        self.body.whitening.start_from(relative)
        self.thresholds.copy_(torch.linspace(float(loudest.min()), float(loudest.max()), _LEVELS))

    def forward(self, inputs: Tensor) -> Tensor:
        relative, loudest = _apart(inputs)
        features = self.body(relative)
        pooled = torch.cat([features.amax(3), features.mean(3)], 1).flatten(1)
        scores: Tensor = self.head(pooled) + self.levels(torch.tanh(4 * (loudest - self.thresholds)))
        return scores


def _apart(spectrograms: Tensor) -> tuple[Tensor, Tensor]:
    loudest = spectrograms.amax((2, 3))
    return spectrograms - loudest[..., None, None] + _USUAL_PEAK, loudest


def audio_cnn(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """As image_cnn, and then an average over time."""
    stages, (width, bands, frames) = halving_stages(input_shape, enough=lambda sides: sides[0] <= 5)
    return sequence(stages=stages, pool=nn.AvgPool2d((1, frames)), head=head(width * bands, num_classes))
