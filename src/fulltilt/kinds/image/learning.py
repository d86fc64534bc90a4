"""How images are learned."""

import math
from dataclasses import replace
from typing import Any

from torch import nn

from fulltilt.data.samples import Samples
from fulltilt.kinds.augmentation import Displacement
from fulltilt.kinds.encoding import Encoding
from fulltilt.kinds.image.networks import deep_mnist, image_cnn
from fulltilt.kinds.image.quick import QuickCnn
from fulltilt.kinds.image.resnet import resnet18
from fulltilt.kinds.image.symmetries import harmless_shifts, is_worth_mirroring
from fulltilt.kinds.learning import Learning
from fulltilt.kinds.networks import FOR_ANY_KIND, Network
from fulltilt.kinds.recipe import FixedWork, Recipe

OTHER_NETWORKS: dict[str, Network] = {"image-cnn": image_cnn, "resnet18": resnet18, "deep-mnist": deep_mnist}

_GREY_WIDTHS, _COLOUR_WIDTHS = (16, 48, 64), (48, 128, 128)
_PIXELS_FOR_THREE_STAGES = 48 * 48
_QUICK_WORK, _OTHER_WORK = FixedWork(5e7, 2, 40), FixedWork(1.4e8, 3, 60)


class ImageLearning(Learning):
    networks = {"quick-cnn": QuickCnn} | OTHER_NETWORKS | FOR_ANY_KIND

    def settings(self, network: str, encoding: Encoding, train: Samples) -> dict[str, Any]:
        if self.networks.get(network) is not QuickCnn:
            return {}
        channels, *sides = encoding.input_shape
        widths = _GREY_WIDTHS if channels == 1 else _COLOUR_WIDTHS
        more = max(0, math.ceil(math.log(math.prod(sides) / _PIXELS_FOR_THREE_STAGES, 4)))
        return {"widths": [32] * more + list(widths), "mirrors": is_worth_mirroring(train)}

    def recipe(self, model: nn.Module, encoding: Encoding, train: Samples, *, balance: bool) -> Recipe:
        shape = encoding.input_shape
        if not isinstance(model, QuickCnn):
            return _OTHER_WORK.recipe(shape, len(train), rate=3e-3, augmentation=shifts_for(train))
        return replace(with_muon(_QUICK_WORK, shape, len(train)), augmentation=shifts_for(train))


LEARNING = ImageLearning()


def shifts_for(train: Samples) -> Displacement:
    return Displacement(*harmless_shifts(train, *(round(side / 14) for side in train.shape[1:])))


def with_muon(work: FixedWork, input_shape: tuple[int, ...], samples: int) -> Recipe:
    # Batches are of nearly one size, since Muon would step as far for a last one of a few samples.
    batches = max(1, round(samples / (32 if samples < 1000 else 64 if samples < 4000 else 128)))
    batch_size = math.ceil(samples / batches)
    settings = {"schedule": "warm_up_then_linear", "weight_decay": 0.01, "betas": (0.8, 0.99), "label_smoothing": 0.2}
    return work.recipe(input_shape, samples, rate=0.01, muon_speedup=14, batch_size=batch_size, **settings)
