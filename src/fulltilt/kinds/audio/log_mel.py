"""A waveform to a log-mel spectrogram that does not depend on its level."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fulltilt.data.terms import Array

_SILENT_POWER = 1e-20


def loudest_part(wave: Array, length: int) -> Array:
    """Exactly `length` samples without their offset: the stretch with most energy, or all of them amid silence."""
    wave = wave.astype(np.float64)
    wave -= wave.sum() / max(len(wave), 1)
    if len(wave) <= length:
        before = (length - len(wave)) // 2
        return np.pad(wave, (before, length - len(wave) - before))
    energy = np.concatenate([[0], np.cumsum(wave**2)])
    stretches = energy[length:] - energy[:-length]
    # Many stretches hold all of a short sound. The middle one centres it, as padding would.
    best = np.flatnonzero(stretches >= 0.999 * stretches.max())
    start = best[len(best) // 2]
    return wave[start : start + length]


def log_mel(wave: Array, rate: int, window: int, hop: int, bands: int, range_db: float) -> Array:
    """(bands, frames) in decibels below the loudest cell, down to -range_db. Silence is -range_db throughout."""
    size = 1 << (window - 1).bit_length()
    spectrum = np.fft.rfft(sliding_window_view(wave, window)[::hop] * np.hanning(window), size)
    # Not a matrix product: BLAS would start threads of its own, and every core is decoding already.
    power = np.einsum("bf,tf->bt", _filters(rate, size, bands), spectrum.real**2 + spectrum.imag**2)
    relative = power / max(power.max(), _SILENT_POWER)
    decibels: Array = 10 * np.log10(np.maximum(relative, 10 ** (-range_db / 10)))
    return decibels.astype(np.float32)


@functools.lru_cache(maxsize=4)
def _filters(rate: int, size: int, bands: int) -> Array:
    """Triangles of height 1, evenly spaced from 0 Hz to half the rate on the scale 2595 log10(1 + f / 700)."""
    edges = 700 * (np.geomspace(1, 1 + rate / 2 / 700, bands + 2) - 1)
    frequencies = np.fft.rfftfreq(size, 1 / rate)
    return np.stack([np.interp(frequencies, edges[band : band + 3], [0, 1, 0]) for band in range(bands)])
