"""The built-in networks that take any kind of data, and the parts of the others."""

import math
from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fulltilt.errors import InputError

MAX_LAYER_WEIGHTS = 1 << 28  # 4 GiB, with the gradient and Adam's two moments

Network = Callable[..., nn.Module]  # takes the input shape, the number of outputs, and any settings as keywords


class FromData(nn.Module):
    """A network that takes some of its starting weights from the data."""

    def start_from(self, inputs: Tensor) -> None:
        """Called once, without gradients, with a sample of the standardised training inputs."""


class FixedBody(FromData):
    """A network of fixed features, whose head is solved for and not trained."""

    def __init__(self, features: int, outputs: int) -> None:
        super().__init__()
        self.centre, self.scale = nn.Buffer(torch.zeros(features)), nn.Buffer(torch.ones(features))
        self.head = dense(features, outputs)

    def features(self, inputs: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        scores: Tensor = self.head((self.features(inputs) - self.centre) * self.scale)
        return scores


def mlp(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """One hidden layer of 32 units."""
    return sequence(
        flatten=nn.Flatten(), fc1=dense(math.prod(input_shape), 32), relu=nn.ReLU(), fc2=nn.Linear(32, num_classes)
    )


def table_mlp(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Three hidden layers of 256 units."""
    sizes = (math.prod(input_shape), 256, 256)
    hidden = (nn.Sequential(dense(size, 256), nn.ReLU(), nn.Dropout(0.2)) for size in sizes)
    return sequence(flatten=nn.Flatten(), hidden=nn.Sequential(*hidden), output=nn.Linear(256, num_classes))


FOR_ANY_KIND: dict[str, Network] = {"table-mlp": table_mlp, "mlp": mlp}


def head(inputs: int, num_classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.2), dense(inputs, num_classes))


def sequence(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))


def dense(inputs: int, outputs: int) -> nn.Linear:
    if inputs * outputs > MAX_LAYER_WEIGHTS:
        raise InputError(
            f"Inputs of this size need a layer of {inputs * outputs:,} weights, over the limit of "
            f"{MAX_LAYER_WEIGHTS:,}. Use smaller images, or your own network with --model FILE.py:FUNCTION."
        )
    return nn.Linear(inputs, outputs)
