"""How clips are learned: as pictures of their spectrograms."""

from dataclasses import replace
from typing import Any

from torch import nn

from fulltilt.data.samples import Samples
from fulltilt.kinds.audio.networks import QuickAudioCnn, audio_cnn
from fulltilt.kinds.augmentation import Displacement
from fulltilt.kinds.encoding import Encoding
from fulltilt.kinds.image.learning import OTHER_NETWORKS, with_muon
from fulltilt.kinds.image.symmetries import harmless_shifts
from fulltilt.kinds.learning import Learning
from fulltilt.kinds.networks import FOR_ANY_KIND, Network
from fulltilt.kinds.recipe import FixedWork, Recipe

_OWN_NETWORKS: dict[str, Network] = {"quick-audio-cnn": QuickAudioCnn, "audio-cnn": audio_cnn}
_WIDTHS, _LAST_WIDTH = (16, 48, 96), 96
_CELLS_FOR_THREE_STAGES = 40 * 128
_QUICK_WORK, _OTHER_WORK = FixedWork(8e7, 4, 40), FixedWork(0.9e8, 5, 40)


class AudioLearning(Learning):
    networks = _OWN_NETWORKS | OTHER_NETWORKS | FOR_ANY_KIND

    def settings(self, network: str, encoding: Encoding, train: Samples) -> dict[str, Any]:
        _, bands, frames = encoding.input_shape
        more = [_LAST_WIDTH] * (bands * frames > _CELLS_FOR_THREE_STAGES)
        return {"widths": [*_WIDTHS, *more]} if self.networks.get(network) is QuickAudioCnn else {}

    def recipe(self, model: nn.Module, encoding: Encoding, train: Samples, *, balance: bool) -> Recipe:
        *_, frames = shape = encoding.input_shape
        changes = Displacement(*harmless_shifts(train, 1, frames // 8), blank_columns=frames // 4)
        if not isinstance(model, QuickAudioCnn):
            return _OTHER_WORK.recipe(shape, len(train), rate=3e-3, augmentation=changes)
        return replace(with_muon(_QUICK_WORK, shape, len(train)), augmentation=changes)


LEARNING = AudioLearning()
