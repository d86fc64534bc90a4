"""How a picture is brought to the model's size, as an ONNX graph. It weighs and rounds pixels as Pillow does."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from fulltilt.data.formats.pictures import BACKGROUND
from fulltilt.data.terms import Array
from fulltilt.errors import InputError
from fulltilt.kinds.graph import DOUBLE, Graph, RawInputs, Value
from fulltilt.kinds.image.encoding import ImageEncoding

_LUMA = np.array([19595, 38470, 7471]) / 65536
_FIXED_POINT = 2.0**22  # of the weights for bytes
_RGBA_OF = [[0, 0, 0, 1], [0, 0, 0, 1], [0, 1, 2, 3], [0, 1, 2, 3]]  # for 1 to 4 channels, and an opaque one after them


def raw_inputs(graph: Graph, encoding: ImageEncoding, mean: Array, std: Array) -> RawInputs:
    channels, height, width = encoding.input_shape
    are_levels = encoding.resize_arrays or (mean.min() >= 0 and (mean + std).max() <= 2 * encoding.white)
    if channels not in (1, 3) or not are_levels:
        raise InputError(
            "This model takes arrays that are no pictures, and those are raw already. Export without --raw."
        )
    dtype = np.uint16 if encoding.deep else np.uint8
    picture = graph.input("picture", dtype, ["height", "width", "channels"])

    def stored(levels: Value) -> Value:
        return levels if encoding.deep else graph.Clip(graph.Floor(levels + 0.5), 0.0, 255.0)

    layers = graph.Pad(picture.to(DOUBLE) * (255 / np.iinfo(dtype).max), [0, 1], 255.0, [2])
    layers = graph.Gather(layers, graph.Gather(_RGBA_OF, picture.size(2) - 1), axis=2)
    opacity = layers.part(2, 3) / 255.0
    colours = stored(layers.part(2, 0, 3) * opacity + (1.0 - opacity) * float(BACKGROUND))
    planes = graph.Transpose(colours if channels == 3 else stored(colours @ _LUMA[:, None]), perm=[2, 0, 1])
    encoded = (_fitted(planes, encoding, stored) * (encoding.white / 255)).with_axis(0)

    random, feeds, given = np.random.default_rng(0), [], []
    for size in [(width, height), (2 * width + 3, 3 * height + 1)]:
        blotches = Image.fromarray(random.integers(0, 256, (5, 5, 3), np.uint8)).resize(size)
        pixels = np.asarray(blotches.convert("L" if encoding.deep else "RGB")).astype(dtype) * (
            257 if encoding.deep else 1
        )
        feeds.append({"picture": np.atleast_3d(pixels)})
        given.append(Image.fromarray(pixels))
    description = f"`picture` is {np.dtype(dtype)}, (height, width, channels): one upright picture of any size."
    return RawInputs(encoded, description, feeds, given)


def _fitted(planes: Value, encoding: ImageEncoding, stored: Callable[[Value], Value]) -> Value:
    """Across and then down, each as a product with the weights of the pixels."""
    graph, wanted = planes.graph, [float(side) for side in encoding.input_shape[1:]]
    sides = [planes.size(axis).to(DOUBLE) for axis in (1, 2)]
    scales = [goal / side for goal, side in zip(wanted, sides, strict=True)]
    for axis in (1, 0):
        side, goal = sides[axis], wanted[axis]
        span = goal / graph.Max(*scales) if encoding.crop else side
        inner: Any = graph.Max(graph.Round(side * graph.Min(*scales)), 1.0) if encoding.pad else goal
        places = np.arange(goal) - graph.Floor(graph.Sub(goal, inner) / 2.0)
        step, is_inside = span / inner, graph.And(places >= 0.0, places < inner).to(DOUBLE)
        centres = (side - span) / 2.0 + (places + 0.5) * step
        distances = graph.Abs(graph.Range(0.5, side, 1.0).with_axis(1) - centres) / graph.Max(step, 1.0)
        weights = (_cubic(distances) if encoding.crop else graph.Max(1.0 - distances, 0.0)) * is_inside
        weights = weights / graph.Max(graph.ReduceSum(weights, [0]), 1e-30)
        weights = weights if encoding.deep else graph.Round(weights * _FIXED_POINT) / _FIXED_POINT
        planes = graph.Transpose(stored(planes @ weights + (1.0 - is_inside) * float(BACKGROUND)), perm=[0, 2, 1])
    return planes


def _cubic(x: Value) -> Value:
    """Keys' kernel, with a = -0.5."""
    near, far = (1.5 * x - 2.5) * x * x + 1.0, ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0
    return near * (x < 1.0).to(DOUBLE) + far * x.graph.And(x >= 1.0, x < 2.0).to(DOUBLE)
