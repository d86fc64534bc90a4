"""The built-in networks that take any kind of data, and the parts of the others."""

import math
from collections import OrderedDict
from collections.abc import Callable

from torch import nn

from fulltilt.errors import InputError

MAX_LAYER_WEIGHTS = 1 << 28  # 4 GiB, with the gradient and Adam's two moments

Network = Callable[[tuple[int, ...], int], nn.Module]  # takes the input shape and the number of outputs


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


def dense(inputs: int, outputs: int) -> nn.Module:
    if inputs * outputs > MAX_LAYER_WEIGHTS:
        raise InputError(
            f"Inputs of this size need a layer of {inputs * outputs:,} weights, over the limit of "
            f"{MAX_LAYER_WEIGHTS:,}. Use smaller images, or your own network with --model FILE.py:FUNCTION."
        )
    return nn.Linear(inputs, outputs)
