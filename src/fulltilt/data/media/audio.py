"""Audio clips as log-mel spectrograms of shape (1, bands, frames)."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from fulltilt.data.archives import opened
from fulltilt.data.media.file_encoding import FileEncoding, labels_in, survey
from fulltilt.data.media.kinds import MediaKind
from fulltilt.data.media.log_mel import log_mel, loudest_part
from fulltilt.data.samples import Array, Hints, Samples
from fulltilt.data.split_files import is_table_file
from fulltilt.errors import InputError

MAX_RATE = 22_050
MAX_STORED_SECONDS = 10

_BANDS = 40
_RANGE_DB = 60
_LEAST_FRAMES, _MOST_FRAMES, _FRAME_MULTIPLE = 16, 128, 8
_HOP_SECONDS = 0.01
_WINDOW_IN_HOPS = 2.5
_LEAST_WINDOW = 200  # a shorter one would leave the lowest bands without a frequency


@dataclass(frozen=True)
class AudioEncoding(FileEncoding):
    kind: ClassVar[MediaKind] = "audio"

    shape: tuple[int, ...]
    sample_rate: int
    window: int  # in samples, as is hop
    hop: int
    range_db: int = _RANGE_DB

    @property
    def length(self) -> int:
        """The samples that are kept of each clip."""
        return self.window + self.hop * (self.shape[2] - 1)

    def describe(self) -> str:
        return (
            f"audio clips, mixed to mono at {self.sample_rate:,} Hz and padded or cropped to "
            f"{self.length / self.sample_rate:.2f} s ({self.shape[1]} mel bands x {self.shape[2]} frames)"
        )

    def to_json(self) -> dict[str, Any]:
        settings = asdict(self) | self.label_format.to_json()
        del settings["labels_as"]
        return {"input_shape": list(settings.pop("shape")), **settings, "length": self.length}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        channels, bands, frames = stored["input_shape"]
        rate, window, hop, range_db = (stored[key] for key in ("sample_rate", "window", "hop", "range_db"))
        numbers = (bands, frames, rate, window, hop, range_db)
        if channels != 1 or not all(type(number) is int and 0 < number <= MAX_RATE for number in numbers):
            raise ValueError("the audio settings are out of range")
        return cls((1, bands, frames), rate, window, hop, range_db, **labels_in(stored))

    @classmethod
    def choose(cls, files: list[Path], hints: Hints) -> Self:
        from fulltilt.data.media.clips import read_header

        headers = survey(files, read_header)
        # A low rate among the clips wins: above it, a model would learn which recorder made a clip.
        rate = min(MAX_RATE, int(np.quantile([header.rate for header in headers], 0.1, method="lower")))
        seconds = min(MAX_STORED_SECONDS, float(np.quantile([header.seconds for header in headers], 0.95)))
        hop = math.ceil(rate * max(_HOP_SECONDS, seconds / _MOST_FRAMES))
        frames = math.ceil(seconds * rate / hop / _FRAME_MULTIPLE) * _FRAME_MULTIPLE
        shape = (1, _BANDS, min(max(frames, _LEAST_FRAMES), _MOST_FRAMES))
        return cls(shape, rate, max(_LEAST_WINDOW, round(_WINDOW_IN_HOPS * hop)), hop)

    def encode(self, path: Path) -> Array:
        from fulltilt.data.media.clips import read_clip

        return self._spectrogram(read_clip(path, self.sample_rate))

    def from_array(self, values: Array, source: str) -> Samples:
        if values.ndim not in (1, 2) or values.shape[-1] < self.window or not np.isfinite(values).all():
            raise InputError(
                f"{source} has shape {values.shape}, but the model takes clips. Give one mono clip of finite values at "
                f"{self.sample_rate:,} Hz, or one in each row."
            )
        scale = np.iinfo(values.dtype).max if values.dtype.kind == "i" else 1
        clips = np.atleast_2d(values).astype(np.float32) / scale
        return Samples(np.stack([self._spectrogram(clip) for clip in clips]), np.empty(0), source)

    def _spectrogram(self, clip: Array) -> Array:
        wave = loudest_part(clip, self.length)
        return log_mel(wave, self.sample_rate, self.window, self.hop, self.shape[1], self.range_db)[np.newaxis]

    def read_labelled(self, path: Path) -> Samples:
        with opened(path) as folder:
            if folder.is_file() and not is_table_file(folder):
                raise InputError(f"{path} is a file without labels. Give a folder with a subfolder for each class.")
            return self._read_split_to_score(folder)

    def read_inputs(self, path: Path) -> Samples:
        with opened(path) as found:
            is_many = found.is_dir() or (found.is_file() and is_table_file(found))
            return self._read_files_to_predict(found) if is_many else self._read_file(path)
