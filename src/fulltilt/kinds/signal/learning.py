"""How signals are learned. They get no augmentation, since no change is harmless for all of them."""

import math

from torch import nn

from fulltilt.kinds.learning import Learning
from fulltilt.kinds.networks import FOR_ANY_KIND, head, sequence
from fulltilt.kinds.recipe import FixedWork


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
    return sequence(stages=nn.Sequential(*stages), pool=nn.AdaptiveAvgPool1d(1), head=head(channels, num_classes))


class SignalLearning(Learning):
    networks = {"signal-cnn": signal_cnn} | FOR_ANY_KIND
    work = FixedWork(2e-3, 8e6, 10, 300)


LEARNING = SignalLearning()
