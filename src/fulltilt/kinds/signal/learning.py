"""How signals are learned. They get no augmentation, since no change is harmless for all of them."""

import math

from torch import nn

from fulltilt.data.samples import Samples
from fulltilt.kinds.encoding import Encoding
from fulltilt.kinds.learning import Learning
from fulltilt.kinds.networks import FOR_ANY_KIND, head, sequence
from fulltilt.kinds.recipe import FixedWork, Recipe
from fulltilt.kinds.signal.kernels import RandomKernels

_WORK = FixedWork(8e6, 10, 300)
_SAMPLES_FOR_A_TRAINED_NETWORK = 4000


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
    networks = {"random-kernels": RandomKernels, "signal-cnn": signal_cnn} | FOR_ANY_KIND

    def usual_network(self, train: Samples, *, takes_steps: bool) -> str:
        return "signal-cnn" if takes_steps or len(train) >= _SAMPLES_FOR_A_TRAINED_NETWORK else "random-kernels"

    def recipe(self, model: nn.Module, encoding: Encoding, train: Samples, *, balance: bool) -> Recipe:
        if isinstance(model, RandomKernels):
            return Recipe.for_a_fitted_head(len(train))
        return _WORK.recipe(encoding.input_shape, len(train), rate=2e-3)


LEARNING = SignalLearning()
