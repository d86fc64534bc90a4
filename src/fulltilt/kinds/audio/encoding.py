"""Audio clips as log-mel spectrograms of shape (1, bands, frames)."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from msgspec import Meta

from fulltilt.data.formats.clips import RATES, Header, read_clip, read_header
from fulltilt.data.formats.endings import Content
from fulltilt.data.manifest import Manifest, Values
from fulltilt.data.terms import Array
from fulltilt.errors import InputError
from fulltilt.kinds.audio.log_mel import centred, decibels, loudest_part, mel_power, mels, squeezed
from fulltilt.kinds.decoding import survey
from fulltilt.kinds.encoding import Encoding, Size

_MELS_IN_A_BAND, _FEWEST_BANDS = 54, 40
_FEWEST_FRAMES, _MOST_FRAMES, _MULTIPLE = 16, 256, 8
_HOP_SECONDS = 0.01
_WINDOW_IN_HOPS = 2.5
_WINDOW_PER_BAND = 5  # with fewer samples, the lowest bands would have no frequency
_RANGE_DB = 80

_Count = Annotated[int, Meta(gt=0, le=1000)]
_Samples = Annotated[int, Meta(gt=0, le=10 * RATES[-1])]


@dataclass(frozen=True, kw_only=True)
class AudioEncoding(Encoding):
    dimensions = 3
    origin_keys = ("label_column",)

    input_shape: tuple[Annotated[int, Meta(ge=1, le=1)], _Count, _Count]
    sample_rate: Annotated[int, Meta(gt=0, le=RATES[-1])]
    window: _Samples
    hop: _Samples
    range_db: _Count = 60
    whole: bool = False  # otherwise a clip loses its level, and a long one all but its loudest part

    @classmethod
    def learn(cls, train: Manifest, size: Size, network: str | None = None) -> Self:
        headers = survey(train, read_header, Header)
        # A low rate among the clips wins: above it, a model would learn which recorder made a clip.
        rate = int(np.quantile([header.rate for header in headers], 0.1, method="lower"))
        seconds = float(np.quantile([header.seconds for header in headers], 0.95))
        hop = math.ceil(rate * max(_HOP_SECONDS, seconds / _MOST_FRAMES))
        frames = min(max(_rounded_up(seconds * rate / hop), _FEWEST_FRAMES), _MOST_FRAMES)
        bands = max(_FEWEST_BANDS, _rounded_up(mels(rate / 2) / _MELS_IN_A_BAND))
        window = max(_WINDOW_PER_BAND * bands, round(_WINDOW_IN_HOPS * hop))
        sizes = {"sample_rate": rate, "window": window, "hop": hop, "range_db": _RANGE_DB}
        return cls(input_shape=(1, bands, frames), origin=train.origin, whole=True, **sizes)

    @property
    def length(self) -> int:
        """The samples that the frames cover."""
        return self.window + self.hop * (self.input_shape[2] - 1)

    @property
    def full_scale(self) -> float:
        """The power of a sine from -1 to 1."""
        return (self.window / 4) ** 2

    def describe(self) -> str:
        shortened = "squeezed" if self.whole else "cropped"
        return (
            f"audio clips, mixed to mono at {self.sample_rate:,} Hz and padded or {shortened} to "
            f"{self.length / self.sample_rate:.2f} s ({self.input_shape[1]} mel bands x {self.input_shape[2]} frames)"
        )

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"length": self.length}

    def from_file(self, content: Content, *, is_to_predict: bool = False) -> Array:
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
        wave, (_, bands, frames) = centred(clip, self.length), self.input_shape
        wave = wave if self.whole else loudest_part(wave, self.length)
        power = squeezed(mel_power(wave, self.sample_rate, self.window, self.hop, bands), frames)
        return decibels(power, self.range_db, self.full_scale if self.whole else None)[np.newaxis]


def _rounded_up(count: float) -> int:
    return math.ceil(count / _MULTIPLE) * _MULTIPLE


ENCODING = AudioEncoding
