"""The steps of log_mel.py, as an ONNX graph."""

import numpy as np

from fulltilt.data.terms import Array
from fulltilt.kinds.audio.encoding import AudioEncoding
from fulltilt.kinds.audio.log_mel import NEARLY_AS_LOUD, SILENT_POWER, mel_filters, transform_size
from fulltilt.kinds.graph import DOUBLE, INT64, Graph, RawInputs, Value


def raw_inputs(graph: Graph, encoding: AudioEncoding, mean: Array, std: Array) -> RawInputs:
    wave = graph.input("waveform", np.float32, ["batch", "samples"]).to(DOUBLE)
    missing = graph.Max(encoding.length - wave.size(1), 0)
    wave = _padded(wave - graph.ReduceMean(wave, [1]), missing / 2, missing - missing / 2)
    power = _mel_power(wave if encoding.whole else _loudest_part(wave, encoding.length), encoding)
    power = _squeezed(power, encoding)
    loudest = graph.Max(graph.ReduceMax(power, [1, 2]), SILENT_POWER)
    power = graph.Max(power, loudest * 10 ** (-encoding.range_db / 10))
    levels = graph.Log(power / (encoding.full_scale if encoding.whole else loudest)) * (10 / np.log(10))

    random, clips = np.random.default_rng(0), []
    for length in (max(encoding.window, encoding.length * 2 // 3), encoding.length * 3 // 2):
        sweep = np.sin(np.linspace(0, 1, length) ** 2 * length / 2) * np.hanning(length)
        clips.append(np.asarray([0.3 * sweep + random.normal(0, 0.003, length)], np.float32))
    description = f"`waveform` is float32, (batch, samples): mono clips of any length at {encoding.sample_rate} Hz."
    encoded = graph.Transpose(levels, perm=[0, 2, 1]).with_axis(1)
    return RawInputs(encoded, description, [{"waveform": clip} for clip in clips], clips)


def _padded(wave: Value, before: Value | int, after: Value | int) -> Value:
    graph = wave.graph
    return graph.Pad(wave, graph.Concat(*(graph.Reshape(each, [1]) for each in (before, after)), axis=0), None, [1])


def _loudest_part(wave: Value, length: int) -> Value:
    graph = wave.graph
    energy = _padded(graph.CumSum(wave * wave, 1), 1, 0)
    stretches = energy.part(1, length) - energy.part(1, 0, -length)
    counts = graph.CumSum((stretches >= NEARLY_AS_LOUD * graph.ReduceMax(stretches, [1])).to(INT64), 1)
    start = graph.ArgMax((counts > counts.part(1, -1) / 2).to(DOUBLE), axis=1)
    return graph.GatherElements(wave, start + graph.Range(0, length, 1), axis=1)


def _mel_power(wave: Value, encoding: AudioEncoding) -> Value:
    """(batch, frames, bands). ONNX's window is as long as its transform, so it ends in zeros."""
    graph, size = wave.graph, transform_size(encoding.window)
    taper = np.pad(np.hanning(encoding.window), (0, size - encoding.window))
    spectrum = graph.STFT(_padded(wave, 0, size - encoding.window).with_axis(2), encoding.hop, taper, size, onesided=1)
    filters = mel_filters(encoding.sample_rate, size, encoding.input_shape[1])
    return graph.ReduceSumSquare(spectrum, [3], keepdims=0) @ filters.T


def _squeezed(power: Value, encoding: AudioEncoding) -> Value:
    graph, (_, bands, frames) = power.graph, encoding.input_shape
    roots = graph.Sqrt(graph.Sqrt(power))
    changes = graph.ReduceSumSquare(roots.part(1, 1) - roots.part(1, 0, -1), [2], keepdims=0)
    _, cuts = graph.several("TopK", 2, changes, [frames - 1], axis=1)
    is_cut = graph.ScatterElements(changes * 0.0, cuts, cuts.to(DOUBLE) * 0.0 + 1.0, axis=1)
    places = graph.Expand(_padded(graph.CumSum(is_cut, 1), 1, 0).to(INT64).with_axis(2), [1, 1, bands])
    return graph.ScatterElements(power.part(1, 0, frames) * 0.0, places, power, axis=1, reduction="max")
