"""Images, from picture files, IDX files or arrays, as (channels, height, width)."""

import hashlib
import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median_low
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from fulltilt.data.archives import opened, shown
from fulltilt.data.arrays.shapes import read_array_samples, samples_from_array
from fulltilt.data.files import visible_names
from fulltilt.data.labels.formats import LabelFormat
from fulltilt.data.media.cifar import packed_images_in
from fulltilt.data.media.decoding import decode_all
from fulltilt.data.media.file_encoding import FileEncoding, labels_in, split_to_score, survey
from fulltilt.data.media.idx import is_idx, read_images
from fulltilt.data.media.idx_folder import has_idx_name
from fulltilt.data.media.kinds import MediaKind, UnreadableError, kind_by_ending, media_kind
from fulltilt.data.samples import Array, Hints, Samples, Splits, format_shape, sample_axis_in
from fulltilt.data.split_files import ARRAY_SUFFIXES, file_to_score, is_table_file
from fulltilt.data.tabular.encoding import TableEncoding
from fulltilt.data.tabular.table import Table
from fulltilt.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

logger = logging.getLogger(__name__)

MAX_SIDE = 64

_LEAST_SHRUNK_SIDE, _LEAST_ARRAY_SIDE = 16, 8


@dataclass(frozen=True)
class ImageEncoding(FileEncoding):
    kind: ClassVar[MediaKind] = "image"

    shape: tuple[int, ...]
    white: float = 255  # in a picture file becomes this, to match training arrays on another scale
    deep: bool = False  # pixels are kept as float32, as the training files have more than 256 levels
    resize_arrays: bool = False  # the training images were resized, so IDX images of any size are too
    array_shape: tuple[int, ...] | None = None  # of the training arrays, if they were resized
    label_array: str | None = None  # the name of the training file's labels, if it held arrays
    sample_axis: int | None = None  # 0 or -1, if it held arrays
    pixel_table: TableEncoding | None = None  # if the training file had a column for each pixel
    crop: bool = False  # a picture of other proportions loses its ends. Otherwise it is stretched

    def describe(self) -> str:
        return f"{format_shape(self.shape)} images"

    def to_json(self) -> dict[str, Any]:
        return {
            "input_shape": list(self.shape),
            "white": self.white,
            "deep": self.deep,
            "resize_arrays": self.resize_arrays,
            "array_shape": self.array_shape and list(self.array_shape),
            "label_array": self.label_array,
            "sample_axis": self.sample_axis,
            "label_column": self.label_column,
            "pixel_table": self.pixel_table and self.pixel_table.to_json(),
            "crop": self.crop,
            **self.label_format.to_json(),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        shape, white = _shape(stored["input_shape"]), float(stored["white"])
        if not 0 < white < math.inf:
            raise ValueError("the white level must be positive")
        array_shape = _shape(stored["array_shape"]) if stored.get("array_shape") else None
        label_array = str(stored["label_array"]) if stored.get("label_array") else None
        deep, resize_arrays = bool(stored.get("deep")), bool(stored.get("resize_arrays"))
        arrays = array_shape, label_array, sample_axis_in(stored)
        table = TableEncoding.from_json(stored["pixel_table"]) if stored.get("pixel_table") else None
        return cls(shape, white, deep, resize_arrays, *arrays, table, bool(stored.get("crop")), **labels_in(stored))

    @classmethod
    def choose(cls, files: list[Path], hints: Hints) -> Self:
        from fulltilt.data.media.pictures import read_header

        headers = survey(files, read_header)
        sides = median_low(header.height for header in headers), median_low(header.width for header in headers)
        scale = hints.size / max(sides) if hints.size else min(1, MAX_SIDE / max(sides))
        height, width = (max(round(side * scale), min(side, _LEAST_SHRUNK_SIDE, hints.size or side)) for side in sides)
        own_shape = (3 if any(header.colour for header in headers) else 1, height, width)
        shape, crop = (
            (hints.squares.shape_for(sides, len(files)), hints.squares.crop) if hints.squares else (own_shape, False)
        )
        return cls(shape, deep=any(header.deep for header in headers), resize_arrays=True, crop=crop)

    @classmethod
    def splits_of(
        cls,
        train: Samples,
        val: Samples | None,
        test: Samples | None,
        hints: Hints,
        label_array: str | None = None,
        sample_axis: int | None = None,
        label_format: LabelFormat | None = None,
    ) -> Splits:
        """A data set of images that are arrays already. They keep their values and, unless hinted, their size."""
        found = train.inputs.shape[1:]
        if isinstance(hints.like, cls):
            encoding = replace(hints.like, array_shape=found, pixel_table=None, label_column=None)
        elif squares := hints.squares:
            encoding = cls(
                squares.shape_for(found[1:], len(train)), resize_arrays=True, array_shape=found, crop=squares.crop
            )
        elif hints.size:
            sides = (max(1, round(side * hints.size / max(found[1:]))) for side in found[1:])
            encoding = cls((found[0], *sides), resize_arrays=True, array_shape=found)
        else:
            encoding = cls(found, white=1 if _within_one(train.inputs) else 255)
        labels_as = label_format or LabelFormat(hints.task or "classification")
        encoding = replace(encoding, label_array=label_array, sample_axis=sample_axis, labels_as=labels_as)
        if label_format is None and labels_as.task != "classification":
            train, val, test = encoding._typed(train), val and encoding._typed(val), test and encoding._typed(test)
            labels_as.check(train.labels, f"{train.source}: the label", hints.task)
        val, test = (None if samples is None else encoding._fitted(samples) for samples in (val, test))
        return Splits(encoding, encoding._fitted(train), val, test)

    def encode(self, path: Path) -> Array:
        from fulltilt.data.media.pictures import read_picture

        self._require_picture_channels(str(path))
        return self._on_scale(read_picture(path, self.shape, self.crop))

    def from_picture(self, picture: "Image", source: str) -> Samples:
        from fulltilt.data.media.pictures import pixels_of

        self._require_picture_channels(source)
        try:
            pixels = self._on_scale(pixels_of(picture.copy(), self.shape, self.crop))
        except (UnreadableError, OSError, ValueError) as error:
            raise InputError(f"{source} cannot be read: {error}. Give another picture.") from None
        return Samples(pixels[np.newaxis], np.empty(0), source, names=[source])

    def from_array(self, values: Array, source: str) -> Samples:
        shape = self.array_shape or self.shape
        if self.resize_arrays and not self.array_shape:  # as picture files, they may have any size
            shape = _picture_shape(values.shape) or shape
        return self._fitted(samples_from_array(values, shape, source))

    def from_table(self, table: Table) -> Samples:
        return self._from_rows(self.pixel_table.from_table(table)) if self.pixel_table else super().from_table(table)

    def _require_picture_channels(self, source: str) -> None:
        if self.shape[0] not in (1, 3):
            raise InputError(f"{source} is a picture, but the model takes {self.describe()}. Give them as arrays.")

    def _typed(self, samples: Samples) -> Samples:
        """With the labels of arrays as the task needs them."""
        if self.label_format.task == "classification":
            return samples
        return replace(
            samples, labels=self.label_format.read_texts(samples.labels.astype(str).tolist(), samples.source)
        )

    def _on_scale(self, pixels: Array) -> Array:
        if self.deep or self.white != 255:
            return pixels.astype(np.float32) * np.float32(self.white / 255)
        if pixels.dtype == np.uint8:
            return pixels
        if pixels.min() < -0.5 or pixels.max() >= 255.5:
            raise UnreadableError("its values lie outside 0-1 for floats or 0-65,535 for integers; save it as a PNG")
        return pixels.round().astype(np.uint8)

    def read_labelled(self, path: Path) -> Samples:
        if self.pixel_table and _holds_tables(path):
            return self._from_rows(self.pixel_table.read_labelled(path))
        if path.suffix.lower() in ARRAY_SUFFIXES and not path.is_dir():
            return self._typed(self._read_arrays(path, labelled=True))
        with opened(path) as folder:
            if folder.is_file() and is_table_file(folder):
                return self._read_split_to_score(folder)
            if folder.is_file():
                raise InputError(
                    f"{path} is a file without labels. Give a folder with a subfolder for each class, "
                    "or the folder that holds the IDX image and label files."
                )
            if idx := packed_images_in(folder):
                return self._typed(self._fitted(idx.samples(split_to_score(path, idx.splits))))
            if self._holds_arrays(folder):
                return self._typed(self._read_arrays(folder, labelled=True))
            return self._read_split_to_score(folder)

    def read_inputs(self, path: Path) -> Samples:
        if self.pixel_table and _holds_tables(path):
            return self._from_rows(self.pixel_table.read_inputs(path))
        if not path.is_dir():
            if path.suffix.lower() in ARRAY_SUFFIXES:
                return self._read_arrays(path, labelled=False)
            if media_kind(path.parent, path.name):
                return self._read_file(path)
        with opened(path) as found:
            if found.is_file() and is_table_file(found):
                return self._read_files_to_predict(found)
            if not found.is_dir():
                return self._read_idx(path) if has_idx_name(path) or is_idx(path) else self._read_file(path)
            if idx := packed_images_in(found):
                file, images = idx.images(split_to_score(path, idx.splits))
                return self._fitted(Samples(images, np.empty(0), shown(file)))
            if self._holds_arrays(found):
                return self._read_arrays(found, labelled=False)
            return self._read_files_to_predict(found)

    def _from_rows(self, rows: Samples) -> Samples:
        return self._fitted(as_images(rows, self.array_shape or self.shape))

    def _holds_arrays(self, folder: Path) -> bool:
        trained_on_arrays = self.label_array is not None
        return trained_on_arrays and any(name.lower().endswith(ARRAY_SUFFIXES) for name in visible_names(folder))

    def _read_idx(self, path: Path) -> Samples:
        return self._fitted(Samples(read_images(path), np.empty(0), str(path)))

    def _read_arrays(self, path: Path, labelled: bool) -> Samples:
        with file_to_score(path) as file:
            shape = self.array_shape or self.shape
            return self._fitted(read_array_samples(file, shape, labelled, self.label_array, self.sample_axis))

    def _fitted(self, samples: Samples) -> Samples:
        images = samples.inputs
        if images.shape[1:] == self.shape:
            self._check_scale(samples)
            return samples
        if self.resize_arrays and images.dtype != np.uint8 and 0 <= images.min() <= images.max() <= 255:
            images = (images * (255.0 if _within_one(images) else 1.0)).round().astype(np.uint8)
        if not self.resize_arrays or images.dtype != np.uint8 or images.shape[1] not in (1, 3):
            fix = "Give them 1 or 3 channels of 0-255" if self.resize_arrays else "Give images of the training size"
            raise InputError(
                f"{samples.source} holds {format_shape(images.shape[1:])} images, but the model takes "
                f"{self.describe()}. {fix}."
            )
        from fulltilt.data.media.pictures import resize

        content = f"{images.shape} {hashlib.sha256(np.ascontiguousarray(images).data).hexdigest()}"
        resized = decode_all(
            f"{content} {self.shape} {self.crop}",
            tuple,
            len(images),
            lambda: (lambda index: resize(images[index], self.shape, self.crop), {}),
        )
        return replace(samples, inputs=resized.inputs)

    def _check_scale(self, samples: Samples) -> None:
        if self.white == 1 and samples.inputs.max() > 2:
            logger.warning(
                "%s has values over 1, but the model was trained on 0-1. Divide them by 255.", samples.source
            )
        elif self.white == 255 and samples.inputs.any() and _within_one(samples.inputs):
            logger.warning("%s has values of 0-1, unlike the training images. Multiply them by 255.", samples.source)


def as_images(rows: Samples, shape: tuple[int, ...]) -> Samples:
    if (gaps := np.isnan(rows.inputs).any(axis=1)).any():
        raise InputError(
            f"{rows.source}: row {gaps.argmax() + 1:,} lacks some pixels. Fill them in, or remove the row."
        )
    return replace(rows, inputs=rows.inputs.reshape(-1, *shape))


def _picture_shape(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Of a grey picture, or of one or several with their channels first or last."""
    if len(shape) == 2:
        found: tuple[int, ...] = (1, *shape)
    elif len(shape) in (3, 4):
        found = (shape[-1], *shape[-3:-1]) if shape[-1] in (1, 3) else shape[-3:]
    else:
        return None
    return found if found[0] in (1, 3) and min(found[1:]) >= _LEAST_ARRAY_SIDE else None


def _holds_tables(path: Path) -> bool:
    """And no pictures."""
    with opened(path) as place:
        names = list(visible_names(place)) if place.is_dir() else [place.name]
    return any(is_table_file(Path(name)) for name in names) and not any(map(kind_by_ending, names))


def _within_one(images: Array) -> bool:
    return bool(images.max() <= 1 and images.min() >= 0)


def _shape(stored: list[int]) -> tuple[int, ...]:
    if len(stored) != 3 or not all(type(size) is int and size > 0 for size in stored):
        raise ValueError("an image needs three positive sizes")
    return tuple(stored)
