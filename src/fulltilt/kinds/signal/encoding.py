"""Signals and the windows of recordings, as (channels, length)."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from fulltilt.data.manifest import Values
from fulltilt.data.series import MAX_LENGTH, lengths_of, stretched, where_are
from fulltilt.data.terms import Array
from fulltilt.errors import InputError
from fulltilt.kinds.encoding import TABLE_KEYS, Encoding

_MOST_STRETCH = 2


@dataclass(frozen=True, kw_only=True)
class SignalEncoding(Encoding):
    dimensions = 2

    input_shape: tuple[Annotated[int, Meta(gt=0, le=MAX_LENGTH)], ...]

    @property
    def origin_keys(self) -> tuple[str, ...]:
        if self.origin.is_recording:
            return "windowed", "subject_columns", "by_folder"
        return *TABLE_KEYS[1:], "skipped_columns", "equal_length"

    def describe(self) -> str:
        (channels, length), noun = self.input_shape, "windows" if self.origin.windowed else "signals"
        return f"{noun} of {channels} channel{'s' * (channels > 1)} and {length:,} steps"

    def from_values(self, inputs: Values) -> Array:
        """A model that saw one length only knows nothing of far other ones."""
        channels, length = self.input_shape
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
        return stretched(inputs, channels, length)


ENCODING = SignalEncoding
