"""How clips are learned: as pictures of their spectrograms."""

from collections.abc import Sequence

from torch import nn

from fulltilt.data.samples import Samples
from fulltilt.kinds.image.learning import Displacement, ImageLearning
from fulltilt.kinds.image.networks import halving_stages
from fulltilt.kinds.learning import Augmentation, Learning
from fulltilt.kinds.networks import head, sequence
from fulltilt.kinds.recipe import FixedWork


def audio_cnn(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """As image_cnn, and then an average over time, since a sound may come at any moment but not any pitch."""
    stages, (width, bands, frames) = halving_stages(input_shape, enough=lambda sides: sides[0] <= 5)
    return sequence(stages=stages, pool=nn.AvgPool2d((1, frames)), head=head(width * bands, num_classes))


class AudioLearning(Learning):
    networks = {"audio-cnn": audio_cnn} | ImageLearning.networks
    work = FixedWork(3e-3, 0.9e8, 5, 40)

    def augmentation(self, train: Samples, labels: Sequence[str]) -> Augmentation:
        frames = train.shape[-1]
        return Displacement(shift_columns=frames // 8, blank_columns=frames // 8)


LEARNING = AudioLearning()
