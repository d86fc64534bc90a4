"""The network for pictures and spectrograms that is built for time to accuracy, after Jordan's airbench (2024)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fulltilt.kinds.networks import FromData

_MOST_COMPONENTS = 16  # of a patch, unless it has more channels than that
_LEAST_VARIANCE = 5e-4
_LAST_SIDE = 3
_HEAD_GAIN = 32


class Whitening(nn.Conv2d):
    """Fixed filters that give the principal components of small patches, each at unit variance and with both signs."""

    def __init__(self, channels: int, patch: tuple[int, int]) -> None:
        components = min(channels * math.prod(patch), max(_MOST_COMPONENTS, channels))
        super().__init__(channels, 2 * components, patch, bias=False)
        self.requires_grad_(False)

    def start_from(self, inputs: Tensor) -> None:
        patches = F.unfold(inputs, self.weight.shape[2:]).transpose(0, 1).flatten(1).double()
        variances, components = torch.linalg.eigh(patches @ patches.T / patches.shape[1])
        filters = (components / (variances + _LEAST_VARIANCE).sqrt()).T[-self.out_channels // 2 :]
        self.weight.copy_(torch.cat([filters, -filters]).view_as(self.weight))


class Body(nn.Module):
    """Whitening, and then a stage for each width. A stage pools straight after its first convolution."""

    def __init__(self, input_shape: tuple[int, ...], widths: Sequence[int]) -> None:
        super().__init__()
        channels, height, width = input_shape
        self.whitening, self.stages = Whitening(channels, (min(2, height), min(2, width))), nn.Sequential()
        channels, sides = self.whitening.out_channels, [max(1, height - 1), max(1, width - 1)]
        for wider in widths:
            rows, columns = (1 + (side > _LAST_SIDE) for side in sides)
            first = _convolution(channels, wider), nn.MaxPool2d((rows, columns)), _norm(wider), nn.GELU()
            self.stages.append(nn.Sequential(*first, _convolution(wider, wider), _norm(wider), nn.GELU()))
            channels, sides = wider, [sides[0] // rows, sides[1] // columns]
        self.output_shape = channels, *sides

    def forward(self, inputs: Tensor) -> Tensor:
        features: Tensor = self.stages(F.gelu(self.whitening(inputs)))
        return features


class QuickCnn(FromData):
    """With `mirrors`, it learns from mirrored pictures too, and predicts from both views.

    Its head is told which view it has. So mirroring cannot destroy a label, even one that says left or right.
    """

    def __init__(self, input_shape: tuple[int, ...], outputs: int, *, widths: Sequence[int], mirrors: bool) -> None:
        super().__init__()
        self.body = Body(input_shape, widths)
        self.sided = zero_head(self.body.output_shape[0], outputs) if mirrors else None
        # One part of the head finds a thing anywhere, and one knows where it is.
        self.placed = zero_head(math.prod(self.body.output_shape), outputs)
        self.head = zero_head(self.body.output_shape[0], outputs)

    def start_from(self, inputs: Tensor) -> None:
        self.body.whitening.start_from(inputs)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.sided is None:
            return self._scores(inputs, 1)
        if not self.training:
            return (self._scores(inputs, 1) + self._scores(inputs.flip(3), -1)) / 2
        is_mirrored = torch.rand(len(inputs), 1, device=inputs.device) < 0.5
        views = torch.where(is_mirrored[..., None, None], inputs.flip(3), inputs)
        return self._scores(views, 1 - 2 * is_mirrored.to(inputs.dtype))

    def _scores(self, views: Tensor, side: Tensor | int) -> Tensor:
        features = self.body(views)
        strongest = F.max_pool2d(features, self.body.output_shape[1:]).flatten(1)
        scores: Tensor = self.head(strongest) + self.placed(features.flatten(1))
        return scores if self.sided is None else scores + side * self.sided(strongest)


class ScaledLinear(nn.Linear):
    """Adam moves every weight about as far, so a step's effect would otherwise grow with the number of inputs."""

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features * (_HEAD_GAIN / self.in_features), self.weight, self.bias)


def zero_head(inputs: int, outputs: int) -> nn.Module:
    layer = ScaledLinear(inputs, outputs)
    for each in layer.parameters():
        nn.init.zeros_(each)
    return layer


def _convolution(inputs: int, outputs: int) -> nn.Module:
    """It starts by handing its inputs on."""
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight.data[:inputs])
    return layer


def _norm(channels: int) -> nn.Module:
    layer = nn.BatchNorm2d(channels, momentum=0.2)
    layer.weight.requires_grad_(False)
    return layer
