"""Audio clips as log-mel spectrograms of shape (1, bands, frames)."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
from msgspec import Meta

from fulltilt.data.formats.clips import Header, read_clip, read_header
from fulltilt.data.formats.endings import Content
from fulltilt.data.manifest import Manifest, Values
from fulltilt.data.terms import Array
from fulltilt.errors import InputError
from fulltilt.kinds.audio.log_mel import log_mel, loudest_part
from fulltilt.kinds.decoding import survey
from fulltilt.kinds.encoding import Encoding, Size

MAX_RATE = 22_050
MAX_STORED_SECONDS = 10
_BANDS = 40
_LEAST_FRAMES, _MOST_FRAMES, _FRAME_MULTIPLE = 16, 128, 8
_HOP_SECONDS = 0.01
_WINDOW_IN_HOPS = 2.5
_LEAST_WINDOW = 200  # a shorter one would leave the lowest bands without a frequency

_Count = Annotated[int, Meta(gt=0, le=MAX_RATE)]


@dataclass(frozen=True, kw_only=True)
class AudioEncoding(Encoding):
    dimensions = 3
    origin_keys = ("label_column",)

    input_shape: tuple[Annotated[int, Meta(ge=1, le=1)], _Count, _Count]
    sample_rate: _Count
    window: _Count  # in samples, as is hop
    hop: _Count
    range_db: _Count = 60

    @classmethod
    def learn(cls, train: Manifest, size: Size) -> Self:
        headers = survey(train, read_header, Header)
        # A low rate among the clips wins: above it, a model would learn which recorder made a clip.
        rate = min(MAX_RATE, int(np.quantile([header.rate for header in headers], 0.1, method="lower")))
        seconds = min(MAX_STORED_SECONDS, float(np.quantile([header.seconds for header in headers], 0.95)))
        hop = math.ceil(rate * max(_HOP_SECONDS, seconds / _MOST_FRAMES))
        frames = math.ceil(seconds * rate / hop / _FRAME_MULTIPLE) * _FRAME_MULTIPLE
        shape, window = (1, _BANDS, min(max(frames, _LEAST_FRAMES), _MOST_FRAMES)), round(_WINDOW_IN_HOPS * hop)
        return cls(input_shape=shape, origin=train.origin, sample_rate=rate, window=max(_LEAST_WINDOW, window), hop=hop)

    def for_more_data(self, train: Manifest) -> Self:
        return replace(self, origin=train.origin)

    @property
    def length(self) -> int:
        """The samples that are kept of each clip."""
        return self.window + self.hop * (self.input_shape[2] - 1)

    def describe(self) -> str:
        return (
            f"audio clips, mixed to mono at {self.sample_rate:,} Hz and padded or cropped to "
            f"{self.length / self.sample_rate:.2f} s ({self.input_shape[1]} mel bands x {self.input_shape[2]} frames)"
        )

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"length": self.length}

    def from_file(self, content: Content) -> Array:
        return self._spectrogram(read_clip(content, self.sample_rate))

    def from_values(self, inputs: Values) -> Array:
        clips = np.asarray(inputs.values)
        if clips.ndim != 2 or clips.shape[-1] < self.window or not np.isfinite(clips).all():
            raise InputError(
                f"{inputs.source} has shape {clips.shape}, but the model takes clips. Give one mono clip of finite "
                f"values at {self.sample_rate:,} Hz, or one in each row."
            )
        scale = np.iinfo(clips.dtype).max if clips.dtype.kind == "i" else 1
        return np.stack([self._spectrogram(clip) for clip in clips.astype(np.float32) / scale])

    def _spectrogram(self, clip: Array) -> Array:
        wave = loudest_part(clip, self.length)
        return log_mel(wave, self.sample_rate, self.window, self.hop, self.input_shape[1], self.range_db)[np.newaxis]


ENCODING = AudioEncoding
