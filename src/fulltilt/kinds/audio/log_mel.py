"""A waveform to a log-mel spectrogram."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fulltilt.data.terms import Array

SILENT_POWER = 1e-20
NEARLY_AS_LOUD = 0.999
_VALUES_AT_ONCE = 1 << 20


def centred(wave: Array, length: int) -> Array:
    """Without its offset, and amid silence if it has fewer than `length` samples."""
    wave = wave.astype(np.float64)
    wave -= wave.sum() / max(len(wave), 1)
    missing = max(0, length - len(wave))
    return np.pad(wave, (missing // 2, missing - missing // 2))


def loudest_part(wave: Array, length: int) -> Array:
    """The stretch of `length` samples that has most energy."""
    energy = np.concatenate([[0], np.cumsum(wave**2)])
    stretches = energy[length:] - energy[:-length]
    # Many stretches hold all of a short sound. The middle one centres it, as padding would.
    best = np.flatnonzero(stretches >= NEARLY_AS_LOUD * stretches.max())
    start = best[len(best) // 2]
    return wave[start : start + length]


def mel_power(wave: Array, rate: int, window: int, hop: int, bands: int) -> Array:
    """(bands, frames)."""
    size, frames, taper = transform_size(window), sliding_window_view(wave, window)[::hop], np.hanning(window)
    parts, step = [], max(1, _VALUES_AT_ONCE // size)
    for start in range(0, len(frames), step):
        spectrum = np.fft.rfft(frames[start : start + step] * taper, size)
        # Not a matrix product: BLAS would start threads of its own, and every core is decoding already.
        parts.append(np.einsum("bf,tf->bt", mel_filters(rate, size, bands), spectrum.real**2 + spectrum.imag**2))
    return np.concatenate(parts, axis=1)


def squeezed(power: Array, frames: int) -> Array:
    """Joins the neighbours that differ least, and keeps the louder of each band. So pauses go, and events stay."""
    if power.shape[1] <= frames:
        return power
    changes = np.square(np.diff(power**0.25)).sum(axis=0)
    cuts = np.sort(np.argsort(-changes, kind="stable")[: frames - 1]) + 1
    return np.maximum.reduceat(power, np.append(0, cuts), axis=1)


def decibels(power: Array, range_db: float, reference: float | None) -> Array:
    """Over the power `reference`, or else the loudest cell's, and at most `range_db` below that cell."""
    loudest = max(power.max(), SILENT_POWER)
    relative = np.maximum(power / loudest, 10 ** (-range_db / 10))
    levels: Array = 10 * np.log10(relative if reference is None else relative * (loudest / reference))
    return levels.astype(np.float32)


def transform_size(window: int) -> int:
    return 1 << (window - 1).bit_length()


def mels(frequency: float) -> float:
    return float(2595 * np.log10(1 + frequency / 700))


@functools.lru_cache(maxsize=4)
def mel_filters(rate: int, size: int, bands: int) -> Array:
    """Triangles of height 1, evenly spaced in mels from 0 Hz to half the rate."""
    edges = 700 * (np.geomspace(1, 1 + rate / 2 / 700, bands + 2) - 1)
    frequencies = np.fft.rfftfreq(size, 1 / rate)
    return np.stack([np.interp(frequencies, edges[band : band + 3], [0, 1, 0]) for band in range(bands)])
