"""Filling a signal's gaps and stretching it, as an ONNX graph."""

import numpy as np

from fulltilt.data.terms import Array
from fulltilt.kinds.graph import DOUBLE, FLOAT, INT64, Graph, RawInputs
from fulltilt.kinds.signal.encoding import SignalEncoding


def raw_inputs(graph: Graph, encoding: SignalEncoding, mean: Array, std: Array) -> RawInputs:
    (channels, length), is_window = encoding.known.shape, encoding.origin.windowed
    signal = graph.input("signal", np.float32, ["batch", channels, length if is_window else "steps"])
    is_known = graph.Not(graph.IsNaN(signal))
    values, counts = graph.Where(is_known, signal, np.float32(0)).to(DOUBLE), graph.CumSum(is_known.to(INT64), 2)
    _, known = graph.several(
        "TopK", 2, is_known.to(FLOAT), signal.size(2).with_axis(0), axis=2
    )  # their steps, in order
    last = graph.Max(counts.part(2, -1) - 1, 0)
    end = graph.GatherElements(known, last, axis=2).to(DOUBLE)
    times = np.arange(length, dtype=float) + end * 0.0 if is_window else np.linspace(0, 1, length) * end
    rank = graph.Max(graph.GatherElements(counts, times.to(INT64), axis=2) - 1, 0)
    before, after = (graph.GatherElements(known, each, axis=2) for each in (rank, graph.Min(rank + 1, last)))
    share = graph.Clip((times - before.to(DOUBLE)) / graph.Max(after - before, 1).to(DOUBLE), 0.0, 1.0)
    first, second = (graph.GatherElements(values, each, axis=2) for each in (before, after))
    encoded = first + share * (second - first)
    if encoding.length_channel:
        stretch = graph.Log((graph.ReduceMax(end, [1]) + 1.0) / float(length))
        encoded = graph.Concat(encoded, graph.Expand(stretch, [1, 1, length]), axis=1)

    waves = np.sin(np.arange(length) * np.random.default_rng(0).uniform(0.05, 0.5, (3, channels, 1)))
    signals = np.asarray(mean[:channels, None] + std[:channels, None] * waves, np.float32)
    if not is_window and length > 8:
        signals[1, :, length // 2], signals[2, :, -(length // 4) :] = np.nan, np.nan
    description = "`signal` is float32, (batch, channels, steps), with NaN for a gap and after a short signal."
    return RawInputs(encoded, description, [{"signal": signals}], [signals])
