"""One picture file to upright pixels on a scale of 0 to 255, whatever its mode and depth."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from typing import Literal, NamedTuple

import numpy as np
from pi_heif import register_heif_opener
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from fulltilt.data.formats.endings import Content, UnreadableError, other_content
from fulltilt.data.terms import Array
from fulltilt.errors import describe

MAX_PIXELS = 150_000_000
BACKGROUND = 128  # on mid-grey, both black and white drawings on a transparent canvas show

# Pillow knows many more, among them EPS, which it opens by running Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "HEIF")
_TOO_LARGE = f"it has more than the limit of {MAX_PIXELS:,} pixels; scale it down"
_UNKNOWN = "it is not a PNG, JPEG, BMP, TIFF, WebP, GIF or HEIC picture of a known layout"
_SIDEWAYS = (5, 6, 7, 8)
_DRAFT_MARGIN = 3
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# Pillow keeps the high byte of 16-bit colour. Told of the other byte order, it keeps the low one.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_DEEP_COLOUR = {f"{mode};16{order}" for mode in ("RGB", "RGBA", "RGBX") for order in _OTHER_ORDER}


class Fitting(NamedTuple):
    way: Literal["stretch", "crop", "pad"] = "stretch"  # what becomes of a picture of other proportions
    across_first: bool = False  # otherwise Pillow chooses, and its releases round differently


_STRETCH = Fitting()

register_heif_opener()


@dataclass(frozen=True)
class Header:
    height: int
    width: int
    colour: bool
    deep: bool  # over 8 bits


def read_header(content: Content) -> Header:
    with _open(content) as picture:
        width, height = picture.size
        # A TIFF's size is already the upright one, and asking a PNG for tags that it lacks decodes it.
        if "exif" in picture.info and _orientation(picture) in _SIDEWAYS:
            width, height = height, width
        colour = Image.getmodebase(picture.mode) != "L"
        if picture.mode in ("P", "PA"):
            used = np.asarray(picture.convert("RGB"))
            colour = bool((used != used[..., :1]).any())
        return Header(height, width, colour, _is_deep(picture) or _has_deep_colour(picture))


def read_picture(
    content: Content, shape: tuple[int, ...], fitting: Fitting = _STRETCH, *, deep: bool = False, drafts: bool = True
) -> Array:
    """As (channels, height, width): bytes, or float32 for deep grey and, if that is asked for, for deep colour."""
    with _open(content) as picture:
        if deep and _has_deep_colour(picture):
            return resize(_deep_colour(picture, content), shape, fitting)
        if drafts:  # a JPEG decodes several times faster at a half, a quarter or an eighth of its size
            picture.draft(None, (side := _DRAFT_MARGIN * max(shape[1:]), side))
        return pixels_of(picture, shape, fitting)


def pixels_of(picture: Image.Image, shape: tuple[int, ...], fitting: Fitting) -> Array:
    """It turns the picture upright in place."""
    _upright(picture)
    return _fit(_deep_grey(picture) if _is_deep(picture) else _opaque(picture), shape, fitting)


def resize(pixels: Array, shape: tuple[int, ...], fitting: Fitting) -> Array:
    """Treats (1 or 3, height, width) bytes or float32 as a picture file's would be."""
    if len(pixels) == 1 or pixels.dtype == np.uint8:
        return _fit(Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)), shape, fitting)
    planes = pixels if shape[0] == 3 else [np.einsum("c,chw->hw", _LUMA, pixels)]
    return np.concatenate([_fit(Image.fromarray(plane), (1, *shape[1:]), fitting) for plane in planes])


@contextmanager
def _open(content: Content) -> Iterator[ImageFile.ImageFile]:
    try:
        # Given a name, Pillow maps uncompressed files, and then scrambles a sideways TIFF.
        file = BytesIO(content) if isinstance(content, bytes) else content.open("rb")
        with file, Image.open(file, formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise UnreadableError(_TOO_LARGE)
            yield picture
    except (UnreadableError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise UnreadableError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise UnreadableError(other_content(content) or _UNKNOWN) from None
    except Exception as error:  # damaged files raise errors of many types
        raise UnreadableError(other_content(content) or f"it is cut off or damaged ({describe(error)})") from None


def _orientation(picture: Image.Image) -> object:
    try:
        return picture.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # viewers show a picture with damaged tags as it is stored
        return 1


def _upright(picture: Image.Image) -> Image.Image:
    picture.load()
    if _orientation(picture) != 1:
        ImageOps.exif_transpose(picture, in_place=True)
    return picture


def _has_deep_colour(picture: ImageFile.ImageFile) -> bool:
    return bool(picture.tile) and _raw_mode(picture.tile[0].args) in _DEEP_COLOUR


def _raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _deep_colour(picture: ImageFile.ImageFile, content: Content) -> Array:
    """As (3, height, width), laid on the background."""
    mode = _raw_mode(picture.tile[0].args)
    mode = mode[:-1] + _OTHER_ORDER[mode[-1]]
    with _open(content) as again:
        again.tile = [
            tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode) for tile in again.tile
        ]
        high, low = (np.asarray(_upright(each), np.float32).transpose(2, 0, 1) for each in (picture, again))
    levels = (256 * high + low) / np.float32(257)
    opacity = levels[3] / 255 if picture.mode == "RGBA" else np.float32(1)
    return np.asarray(levels[:3] * opacity + BACKGROUND * (1 - opacity))


def _is_deep(picture: Image.Image) -> bool:
    return picture.mode.startswith(("I", "F"))


def _deep_grey(picture: Image.Image) -> Image.Image:
    """Scaled by the depth, never by the picture's own range, which may be what tells the classes apart."""
    stored = np.asarray(picture)
    tags = getattr(picture, "tag_v2", {})
    white = 1 if picture.mode == "F" else 4095 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 65535
    levels = stored.astype(np.float32) * np.float32(255 / white)
    if not np.isfinite(levels).all():
        raise UnreadableError("it holds NaN or infinite values")
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white; Pillow inverts only up to 8 bits
        levels = 255 - levels
    if "transparency" in picture.info:
        levels[stored == picture.info["transparency"]] = BACKGROUND
    return Image.fromarray(levels)


def _opaque(picture: Image.Image) -> Image.Image:
    if picture.has_transparency_data:
        layer = picture.convert("RGBA")
        picture = Image.new("RGB", picture.size, (BACKGROUND,) * 3)
        picture.paste(layer, mask=layer)
    return picture if picture.mode in ("L", "RGB") else picture.convert("RGB")


def _fit(picture: Image.Image, shape: tuple[int, ...], fitting: Fitting) -> Array:
    channels, height, width = shape
    if channels == 1 and picture.mode == "RGB":
        picture = picture.convert("L")
    if fitting.way == "crop" and fitting.across_first:
        scale = max(width / picture.width, height / picture.height)
        left, top = max(0, picture.width - width / scale) / 2, max(0, picture.height - height / scale) / 2
        box = left, 0, picture.width - left, picture.height
        picture = picture.resize((width, picture.height), Image.Resampling.BICUBIC, box)
        picture = picture.resize((width, height), Image.Resampling.BICUBIC, (0, top, width, picture.height - top))
    elif fitting.way == "crop":
        picture = ImageOps.fit(picture, (width, height), Image.Resampling.BICUBIC)
    elif fitting.way == "pad":
        scale = min(width / picture.width, height / picture.height)
        inner = _stretched(picture, [max(1, round(side * scale)) for side in picture.size], fitting)
        picture = Image.new(inner.mode, (width, height), (BACKGROUND,) * 3 if inner.mode == "RGB" else BACKGROUND)
        picture.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
    elif picture.size != (width, height):
        picture = _stretched(picture, [width, height], fitting)
    return np.broadcast_to(np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1), shape).copy()


def _stretched(picture: Image.Image, size: list[int], fitting: Fitting) -> Image.Image:
    if fitting.across_first:
        picture = picture.resize((size[0], picture.height), Image.Resampling.BILINEAR)
    return picture.resize(size, Image.Resampling.BILINEAR)
