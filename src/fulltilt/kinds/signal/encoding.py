"""Signals and the windows of recordings, as (channels, length)."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
from msgspec import Meta

from fulltilt.data.manifest import Manifest, Values
from fulltilt.data.origin import Origin
from fulltilt.data.series import MAX_LENGTH, lengths_of, stretched, where_are
from fulltilt.data.terms import Array
from fulltilt.errors import InputError
from fulltilt.kinds.encoding import TABLE_KEYS, Encoding, Size

_MOST_STRETCH = 2


@dataclass(frozen=True, kw_only=True)
class SignalEncoding(Encoding):
    dimensions = 2

    input_shape: tuple[Annotated[int, Meta(gt=0, le=MAX_LENGTH)], ...]
    length_channel: bool = False  # whether a last channel holds the logarithm of a signal's steps over the stored ones

    @classmethod
    def learn(cls, train: Manifest, size: Size, network: str | None = None) -> Self:
        (signals, rows), (channels, length) = next(train.parts()), train.origin.shape
        assert isinstance(signals, Values)
        varies = bool(np.ptp(lengths_of(signals)[rows]))
        return cls(input_shape=(channels + varies, length), origin=train.origin, length_channel=varies)

    def for_more_data(self, train: Manifest) -> Self:
        channels, length = train.origin.shape
        return replace(self, input_shape=(channels + self.length_channel, length), origin=train.origin)

    @property
    def known(self) -> Origin:
        return replace(self.origin, shape=(self.input_shape[0] - self.length_channel, self.input_shape[1]))

    @property
    def origin_keys(self) -> tuple[str, ...]:
        if self.origin.is_recording:
            return "windowed", "subject_columns", "by_folder"
        return *TABLE_KEYS[1:], "skipped_columns", "equal_length"

    def describe(self) -> str:
        (channels, length), noun = self.known.shape, "windows" if self.origin.windowed else "signals"
        return f"{noun} of {channels} channel{'s' * (channels > 1)} and {length:,} steps"

    def from_values(self, inputs: Values) -> Array:
        """A model that saw one length only knows nothing of far other ones."""
        channels, length = self.known.shape
        if self.origin.windowed and (shape := np.shape(inputs.values)[1:]) != self.input_shape:
            raise InputError(
                f"{inputs.source} has shape {shape}, but the model takes {self.describe()}. Give windows of that "
                "length, or the whole recording as a data frame."
            )
        if self.origin.equal_length:
            lengths = lengths_of(inputs)
            if (far := (lengths > length * _MOST_STRETCH) | (lengths * _MOST_STRETCH < length)).any():
                raise InputError(
                    f"{where_are(inputs, far)}: a signal has {lengths[far][0]:,} steps, but every training signal had "
                    f"{length:,}. Cut or resample it to that length, and give one signal to a row."
                )
        signals = stretched(inputs, channels, length)
        if not self.length_channel:
            return signals
        stretch = np.log(lengths_of(inputs) / length).astype(np.float32)
        return np.concatenate([signals, np.broadcast_to(stretch[:, None, None], (len(signals), 1, length))], axis=1)


ENCODING = SignalEncoding
