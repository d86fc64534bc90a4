"""Images, from picture files or arrays, as (channels, height, width)."""

import logging
import math
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Annotated, Any, Self

import numpy as np
from msgspec import Meta
from xxhash import xxh3_128_hexdigest

from fulltilt.data.formats.endings import Content, UnreadableError
from fulltilt.data.formats.pictures import Fitting, Header, pixels_of, read_header, read_picture, resize
from fulltilt.data.manifest import Manifest, Values
from fulltilt.data.origin import Origin, Shape
from fulltilt.data.terms import Array, format_shape
from fulltilt.errors import InputError
from fulltilt.kinds.decoding import decode_all, survey
from fulltilt.kinds.encoding import Encoding, Size, Squares

logger = logging.getLogger(__name__)

MAX_PIXELS = 64 * 64
_LEAST_SHRUNK_SIDE = 16
_ALIKE = 1.1  # between the proportions of the tallest and the widest pictures


@dataclass(frozen=True, kw_only=True)
class ImageEncoding(Encoding):
    dimensions = 3
    origin_keys = ("label_array", "sample_axis", "label_column")

    white: Annotated[float, Meta(gt=0, lt=1e38)] = 255  # in a picture file becomes this, to match training arrays
    deep: bool = False  # pixels are kept as float32, as the training pictures have more than 256 levels
    resize_arrays: bool = False  # the training images were resized, so arrays of any size are too
    array_shape: Shape | None = None  # of the training arrays, if they were resized
    crop: bool = False  # a picture of other proportions loses its ends
    pad: bool = False  # or gets margins. Otherwise it is stretched
    exact: bool = False  # `predict` gets the very pixels that a raw ONNX file computes

    @classmethod
    def learn(cls, train: Manifest, size: Size, network: str | None = None) -> Self:
        """Arrays keep their values and, unless asked, their size."""
        origin, found, pad = train.origin, train.origin.shape, False
        if found:
            arrays, _ = next(train.parts())
            assert isinstance(arrays, Values)
            if size is None:
                white = 1 if _within_one(np.asarray(arrays.values)) else 255
                return cls(input_shape=found, origin=origin, white=white, exact=True)
            channels, sides, deep = found[0], found[1:], np.asarray(arrays.values).dtype != np.uint8
        else:
            headers = survey(train, read_header, Header)
            sides = median_low(each.height for each in headers), median_low(each.width for each in headers)
            channels, deep = 3 if any(each.colour for each in headers) else 1, any(each.deep for each in headers)
            tallest, widest = np.quantile([each.width / each.height for each in headers], [0.02, 0.98])
            pad = bool(widest > _ALIKE * tallest)
        if isinstance(size, Squares):
            shape, fitting = size.shape_for(sides, len(train)), {"crop": True}
        else:
            scale = size / max(sides) if size else min(1, math.sqrt(MAX_PIXELS / math.prod(sides)))
            least = [1 if found else min(side, _LEAST_SHRUNK_SIDE, size or side) for side in sides]
            shape, fitting = (channels, *map(max, (round(side * scale) for side in sides), least)), {"pad": pad}
        return cls(
            input_shape=shape,
            origin=origin,
            deep=deep,
            resize_arrays=True,
            array_shape=found or None,
            exact=True,
            **fitting,
        )

    def for_more_data(self, train: Manifest) -> Self:
        return replace(self, origin=train.origin, array_shape=train.origin.shape or None)

    @property
    def known(self) -> Origin:
        takes_any_size = self.resize_arrays and not self.array_shape
        return replace(self.origin, shape=self.array_shape or self.input_shape, takes_any_size=takes_any_size)

    @property
    def _fitting(self) -> Fitting:
        return Fitting("crop" if self.crop else "pad" if self.pad else "stretch", self.exact)

    def describe(self) -> str:
        return f"{format_shape(self.input_shape)} images"

    def stored(self) -> dict[str, Any]:
        return {"pixel_table": None} | super().stored()

    def from_file(self, content: Content, *, is_to_predict: bool = False) -> Array:
        drafts = not (self.exact and is_to_predict)
        return self._on_scale(
            read_picture(content, self._picture_shape(), self._fitting, deep=self.deep, drafts=drafts)
        )

    def from_values(self, inputs: Values) -> Array:
        images, source = inputs.values, inputs.source
        if not isinstance(images, np.ndarray):
            try:
                return np.stack(
                    [self._on_scale(pixels_of(each.copy(), self._picture_shape(), self._fitting)) for each in images]
                )
            except (UnreadableError, OSError, ValueError) as error:
                raise InputError(f"{source} cannot be read: {error}. Give another picture.") from None
        if images.shape[1:] != self.input_shape:
            return self._resized(images, source)
        if self.white == 1 and images.max() > 2:
            logger.warning(f"{source} has values over 1, but the model was trained on 0-1. Divide them by 255.")
        elif self.white == 255 and _within_one(images) and images.any():
            logger.warning(f"{source} has values of 0-1, unlike the training images. Multiply them by 255.")
        return images

    def _picture_shape(self) -> tuple[int, ...]:
        if self.input_shape[0] not in (1, 3):
            raise UnreadableError(f"it is a picture, but the model takes {self.describe()} as arrays")
        return self.input_shape

    def _on_scale(self, pixels: Array) -> Array:
        if self.deep or self.white != 255:
            return pixels.astype(np.float32) * np.float32(self.white / 255)
        if pixels.dtype == np.uint8:
            return pixels
        if pixels.min() < -0.5 or pixels.max() >= 255.5:
            raise UnreadableError("its values lie outside 0-1 for floats or 0-65,535 for integers; save it as a PNG")
        return pixels.round().astype(np.uint8)

    def _resized(self, images: Array, source: str) -> Array:
        if self.resize_arrays and images.dtype != np.uint8 and 0 <= images.min() <= images.max() <= 255:
            images = images * (255.0 if _within_one(images) else 1.0)
            images = images if self.deep else images.round().astype(np.uint8)
        if not self.resize_arrays or not (self.deep or images.dtype == np.uint8) or images.shape[1] not in (1, 3):
            fix = "Give them 1 or 3 channels of 0-255" if self.resize_arrays else "Give images of the training size"
            raise InputError(
                f"{source} holds {format_shape(images.shape[1:])} images, but the model takes {self.describe()}. {fix}."
            )
        content = (
            f"{images.shape} {xxh3_128_hexdigest(np.ascontiguousarray(images).data)} {self.input_shape} {self._fitting}"
        )
        return decode_all(
            content, tuple, len(images), lambda index: resize(images[index], self.input_shape, self._fitting)
        )[0]


def _within_one(images: Array) -> bool:
    return bool(images.max() <= 1 and images.min() >= 0)


ENCODING = ImageEncoding
