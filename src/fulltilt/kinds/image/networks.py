"""The built-in networks for images, which also take spectrograms."""

import math
from collections.abc import Callable

from torch import nn

from fulltilt.errors import InputError
from fulltilt.kinds.networks import dense, head, sequence


def image_cnn(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Pairs of 3x3 convolutions, each followed by a halving, until about 4x4 pixels are left."""
    stages, (width, *sides) = halving_stages(input_shape, enough=lambda sides: max(sides) <= 4)
    return sequence(stages=stages, head=head(width * math.prod(sides), num_classes))


def deep_mnist(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Two 5x5 convolutions and two dense layers: the classic network for MNIST."""
    channels, height, width = input_shape
    if min(height, width) < 4:
        raise InputError(f"deep-mnist needs images of at least 4x4 pixels, not {height}x{width}. Use --model mlp.")
    return sequence(
        conv1=nn.Conv2d(channels, 32, 5, padding=2),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(32, 64, 5, padding=2),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        fc1=dense(64 * (height // 4) * (width // 4), 1024),
        relu3=nn.ReLU(),
        dropout=nn.Dropout(0.5),
        fc2=nn.Linear(1024, num_classes),
    )


def halving_stages(
    input_shape: tuple[int, ...], enough: Callable[[list[int]], bool]
) -> tuple[nn.Module, tuple[int, ...]]:
    """Also returns the shape that comes out."""
    (channels, *sides), stages = input_shape, nn.Sequential()
    while not (len(stages) and enough(sides)):
        width, stage = min(256, 32 << len(stages)), nn.Sequential()
        for inputs in (channels, width):
            stage.extend([nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()])
        stages.append(stage.append(nn.MaxPool2d(2, ceil_mode=True)))
        channels, sides = width, [math.ceil(side / 2) for side in sides]
    return stages, (channels, *sides)
