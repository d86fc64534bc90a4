"""The built-in networks, sized to the data."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple, get_args

from torch import nn

from fulltilt.data.samples import Kind
from fulltilt.errors import InputError
from fulltilt.tasks.resnet import resnet18
from fulltilt.tasks.table_ensemble import TableEnsemble

MAX_LAYER_WEIGHTS = 1 << 28  # 4 GiB, with the gradient and Adam's two moments


def deep_mnist(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Two 5x5 convolutions and two dense layers: the classic network for MNIST."""
    channels, height, width = input_shape
    if min(height, width) < 4:
        raise InputError(f"deep-mnist needs images of at least 4x4 pixels, not {height}x{width}. Use --model mlp.")
    return _sequence(
        conv1=nn.Conv2d(channels, 32, 5, padding=2),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(32, 64, 5, padding=2),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        fc1=_dense(64 * (height // 4) * (width // 4), 1024),
        relu3=nn.ReLU(),
        dropout=nn.Dropout(0.5),
        fc2=nn.Linear(1024, num_classes),
    )


def mlp(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """One hidden layer of 32 units."""
    return _sequence(
        flatten=nn.Flatten(), fc1=_dense(math.prod(input_shape), 32), relu=nn.ReLU(), fc2=nn.Linear(32, num_classes)
    )


def image_cnn(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Pairs of 3x3 convolutions, each followed by a halving, until about 4x4 pixels are left."""
    stages, (width, *sides) = _halving_stages(input_shape, enough=lambda sides: max(sides) <= 4)
    return _sequence(stages=stages, head=_head(width * math.prod(sides), num_classes))


def audio_cnn(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """The same on a spectrogram. It then averages over time, since a sound may come at any moment but not any pitch."""
    stages, (width, bands, frames) = _halving_stages(input_shape, enough=lambda sides: sides[0] <= 5)
    return _sequence(stages=stages, pool=nn.AvgPool2d((1, frames)), head=_head(width * bands, num_classes))


def signal_cnn(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Strided convolutions until at most 256 steps are left, dilated ones that see about 60 of them, and an average."""
    channels, length = input_shape
    convolutions = []
    while length > 256:
        stride = 4 if length > 512 else 2
        convolutions.append(nn.Conv1d(channels, 48, 9, stride, 4, bias=False))
        channels, length = 48, math.ceil(length / stride)
    for width, taps, gap in [(64, 7, 1), (128, 5, 2), (128, 5, 4), (128, 5, 8)]:
        convolutions.append(nn.Conv1d(channels, width, taps, padding="same", dilation=gap, bias=False))
        channels = width
    stages = (nn.Sequential(layer, nn.BatchNorm1d(layer.out_channels), nn.ReLU()) for layer in convolutions)
    return _sequence(stages=nn.Sequential(*stages), pool=nn.AdaptiveAvgPool1d(1), head=_head(channels, num_classes))


def table_mlp(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Three hidden layers of 256 units."""
    sizes = (math.prod(input_shape), 256, 256)
    hidden = (nn.Sequential(_dense(size, 256), nn.ReLU(), nn.Dropout(0.2)) for size in sizes)
    return _sequence(flatten=nn.Flatten(), hidden=nn.Sequential(*hidden), output=nn.Linear(256, num_classes))


class Network(NamedTuple):
    build: Callable[[tuple[int, ...], int], nn.Module]
    kinds: tuple[Kind, ...] = get_args(Kind)


# Stored runs name these and their layers, so a change of architecture needs a new name.
NETWORKS = {
    "image-cnn": Network(image_cnn, ("image", "audio")),
    "audio-cnn": Network(audio_cnn, ("audio",)),
    "signal-cnn": Network(signal_cnn, ("signal",)),
    "table-mlp": Network(table_mlp),
    "table-ensemble": Network(TableEnsemble, ("table",)),
    "resnet18": Network(resnet18, ("image", "audio")),
    "deep-mnist": Network(deep_mnist, ("image", "audio")),
    "mlp": Network(mlp),
}


def _halving_stages(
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


def _head(inputs: int, num_classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.2), _dense(inputs, num_classes))


def _sequence(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def _dense(inputs: int, outputs: int) -> nn.Module:
    if inputs * outputs > MAX_LAYER_WEIGHTS:
        raise InputError(
            f"Inputs of this size need a layer of {inputs * outputs:,} weights, over the limit of "
            f"{MAX_LAYER_WEIGHTS:,}. Use smaller images, or your own network with --model FILE.py:FUNCTION."
        )
    return nn.Linear(inputs, outputs)
