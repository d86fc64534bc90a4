"""Writes small pictures and clips for tests."""

import numpy as np
import soundfile
from data_sets import inputs_of
from PIL import Image


def write_picture(path, level=0, size=(8, 8), mode="L", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, level).convert(mode).save(path, **options)
    return path


def write_pictures(folder, names):
    """Each picture's grey level is its place in `names`."""
    for level, name in enumerate(names):
        write_picture(folder / name, level, format="PNG")
    return folder


def write_tone(path, hertz=440, rate=16000, seconds=0.5, channels=1, level=0.8, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    time = np.arange(round(rate * seconds)) / rate
    wave = level * np.sin(2 * np.pi * hertz * time) * np.hanning(len(time))
    soundfile.write(path, np.tile(wave[:, np.newaxis], channels), rate, **options)
    return path


def levels(samples):
    """The (label, grey level) of each picture."""
    return list(zip(samples.labels.tolist(), inputs_of(samples)[:, 0, 0, 0].tolist(), strict=True))
