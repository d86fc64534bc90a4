"""One audio file to a mono waveform at a given rate, whatever its format, depth and channels."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO

import numpy as np
import soundfile
import soxr

from fulltilt.data.formats.endings import Content, UnreadableError, other_content
from fulltilt.data.terms import Array

MAX_SECONDS = 600
RATES = range(100, 768_001)

_BLOCK_VALUES = 1 << 20
_NO_SOUND = "it has a header but no sound"
_DATA_SIZES = re.compile(r"^ ?(?:data|SSND)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_OPEN_ENDED = 0x7FFF0000  # a recorder that cannot seek declares at least this many bytes


@dataclass(frozen=True)
class Header:
    rate: int
    seconds: float


def read_header(content: Content) -> Header:
    with _open(content) as clip:
        return Header(clip.samplerate, clip.frames / clip.samplerate)


def read_clip(content: Content, rate: int) -> Array:
    """The mean of the channels, as float32. Read in blocks, so that only the result has to fit in memory."""
    with _open(content) as clip:
        resampler = None if clip.samplerate == rate else soxr.ResampleStream(clip.samplerate, rate, 1)
        size = min(clip.frames, _BLOCK_VALUES // clip.channels)
        pieces = []
        while len(block := clip.read(size, dtype="float32", always_2d=True)):
            mono = block.mean(axis=1)
            pieces.append(resampler.resample_chunk(mono) if resampler else mono)
        if not pieces:
            raise UnreadableError(_NO_SOUND)
        if resampler:
            pieces.append(resampler.resample_chunk(np.empty(0, np.float32), last=True))
    wave = np.concatenate(pieces)
    if not np.isfinite(wave).all():
        raise UnreadableError("it holds NaN or infinite values")
    return wave


@contextmanager
def _open(content: Content) -> Iterator[soundfile.SoundFile]:
    try:
        name = str if os.name == "nt" else os.fsencode  # as bytes, a name need not be valid Unicode
        with soundfile.SoundFile(BytesIO(content) if isinstance(content, bytes) else name(content)) as clip:
            _check(clip)
            yield clip
    except (soundfile.SoundFileError, TypeError):  # TypeError is for a .raw file, which has no header
        raise UnreadableError(
            other_content(content) or "it is damaged, or not WAV, FLAC, Ogg, MP3 or AIFF audio"
        ) from None


def _check(clip: soundfile.SoundFile) -> None:
    if clip.frames == 0:
        raise UnreadableError(_NO_SOUND)
    if clip.samplerate not in RATES:
        raise UnreadableError(f"its rate of {clip.samplerate:,} Hz is outside {RATES[0]} to {RATES[-1]:,} Hz")
    if clip.frames == np.iinfo(np.int64).max:
        raise UnreadableError("it does not state its length, so it may be cut off; save it again")
    if clip.frames > MAX_SECONDS * clip.samplerate:
        raise UnreadableError(f"it is longer than the limit of {MAX_SECONDS // 60} minutes; cut it into clips")
    # libsndfile reads what there is of a cut-off WAV or AIFF, and only logs it. Some writers miscount a little.
    if sizes := _DATA_SIZES.search(clip.extra_info):
        declared, present = map(int, sizes.groups())
        if present + 256 < declared < _OPEN_ENDED:
            raise UnreadableError(f"it is cut off after {present:,} of {declared:,} bytes")
