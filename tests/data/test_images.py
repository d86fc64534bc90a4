import io
import struct
import zlib

import numpy as np
import pytest
from data_sets import inputs_of, names_of, read_splits, reloaded
from hypothesis import given
from hypothesis import strategies as st
from media import write_picture, write_pictures
from PIL import Image

from fulltilt.data.formats.pictures import BACKGROUND, read_header
from fulltilt.data.origin import Origin
from fulltilt.errors import InputError
from fulltilt.kinds.encoding import Squares, stored_encoding
from fulltilt.kinds.image.encoding import ImageEncoding
from fulltilt.kinds.reading import read_to_predict, read_to_score

FLAG = np.kron(np.array([[0, 255, 255], [0, 0, 255]], np.uint8), np.ones((16, 16), np.uint8))
# How a camera stores the upright picture under each orientation tag.
STORED = {1: FLAG, 2: FLAG[:, ::-1], 3: FLAG[::-1, ::-1], 4: FLAG[::-1]}
STORED |= {5: FLAG.T, 6: np.rot90(FLAG), 7: FLAG[::-1, ::-1].T, 8: np.rot90(FLAG, -1)}
ORIENTATION = 0x0112


def read(path, shape=(3, *FLAG.shape)):
    return inputs_of(read_to_predict(path, ImageEncoding(input_shape=shape, origin=Origin(kind="image"))))[0].astype(
        float
    )


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_every_orientation_loads_upright(tmp_path, suffix):
    for tag, pixels in STORED.items():
        exif, path = Image.Exif(), tmp_path / f"{tag}.{suffix}"
        exif[ORIENTATION] = tag
        Image.fromarray(pixels).save(path, exif=exif)
        assert np.abs(read(path) - FLAG).mean() < 2, tag
        assert (read_header(path).height, read_header(path).width) == FLAG.shape, tag


@pytest.mark.parametrize(
    ("suffix", "modes"),
    [
        ("png", ["1", "L", "LA", "P", "RGB", "RGBA"]),
        ("jpg", ["L", "RGB", "CMYK"]),
        ("tif", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "LAB"]),
        ("bmp", ["1", "L", "P", "RGB", "RGBA"]),
        ("webp", ["RGB", "RGBA"]),
        ("gif", ["P"]),
        ("ppm", ["1", "L", "RGB"]),
    ],
)
def test_every_mode_gives_the_same_picture(tmp_path, suffix, modes):
    for mode in modes:
        grey = mode in ("1", "L", "LA")
        picture = np.stack([FLAG, FLAG, FLAG if grey else 255 - FLAG])
        Image.fromarray(picture.transpose(1, 2, 0)).convert(mode).save(path := tmp_path / f"{mode}.{suffix}")
        assert np.abs(read(path) - picture).mean() < 10, mode


@pytest.mark.parametrize("level", [0, 255])
def test_a_shape_drawn_only_in_alpha_shows(tmp_path, level):
    for channels in (1, 3):
        Image.fromarray(np.dstack([np.full_like(FLAG, level)] * channels + [FLAG])).save(tmp_path / f"{channels}.png")
    palette = Image.fromarray(FLAG // 255)
    palette.putpalette([level] * 6)
    palette.save(tmp_path / "palette.png", transparency=0)
    Image.fromarray(np.where(FLAG, 257 * level, 9).astype(np.uint16)).save(tmp_path / "deep.png", transparency=9)
    for path in tmp_path.iterdir():
        assert (read(path) == np.where(FLAG, level, BACKGROUND)).all(), path.name


@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [("png", "<u2", 65535), ("tif", "<u2", 65535), ("tif", ">u2", 65535), ("pgm", "<u2", 65535), ("tif", "f4", 1)],
)
def test_deep_grey_is_scaled_by_its_depth_and_keeps_its_levels(tmp_path, suffix, dtype, white):
    stored = np.array([10_000, 10_050, 40_000]) / 65535
    for label, level in zip("abc", stored, strict=True):
        (tmp_path / label).mkdir()
        Image.fromarray(np.full((80, 80), level * white + 1e-9).astype(dtype)).save(tmp_path / label / f"1.{suffix}")
    splits = read_splits(tmp_path)
    assert splits.encoding.input_shape == (1, 64, 64)
    np.testing.assert_allclose(inputs_of(splits.train)[:, 0, 0, 0], 255 * stored, rtol=1e-5)
    assert (read(tmp_path / f"c/1.{suffix}") == 156).all()


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (200, "outside 0-1")])
def test_floats_that_bytes_cannot_hold_are_refused(tmp_path, value, cause):
    Image.new("F", (4, 4), value).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("sizes", "mode", "side", "shape"),
    [
        ([(28, 28)] * 3, "L", None, (1, 28, 28)),
        ([(28, 28)] * 3, "P", None, (1, 28, 28)),
        ([(20, 30), (20, 30), (900, 900)], "RGB", None, (3, 30, 20)),
        ([(640, 480), (640, 480), (1, 1)], "RGB", None, (3, 55, 74)),
        ([(2000, 30)] * 3, "1", None, (1, 16, 523)),
        ([(20, 30)] * 3, "L", 96, (3, 96, 96)),
    ],
)
def test_the_stored_size_follows_the_training_images(tmp_path, sizes, mode, side, shape):
    for label, size in enumerate(sizes):
        write_picture(tmp_path / f"train/{label}/1.png", 51, size, mode)
        write_picture(tmp_path / f"test/{label}/1.png", 51, (5, 70), "RGB")
    splits = read_splits(tmp_path, squares=side and Squares(side, side))
    assert inputs_of(splits.train).shape == inputs_of(splits.test).shape == (3, *shape)
    assert splits.encoding.pad == (len(set(sizes)) > 1)
    assert set(np.unique(inputs_of(splits.test))) == ({51, 128} if splits.encoding.pad else {51})
    assert reloaded(splits.encoding) == splits.encoding


@pytest.mark.parametrize("scale", [1, 1 / 255])
def test_a_run_trained_on_idx_reads_pictures_on_the_same_scale(tmp_path, write_idx, scale):
    write_idx(tmp_path / "idx/images.idx", np.stack([FLAG, FLAG]) * np.array(scale, "u1" if scale == 1 else "f8"))
    write_idx(tmp_path / "idx/labels.idx", np.arange(2, dtype=np.uint8))
    splits = read_splits(tmp_path / "idx")
    Image.fromarray(FLAG).convert("RGB").save(tmp_path / "flag.png")
    samples = read_to_predict(tmp_path / "flag.png", reloaded(splits.encoding))
    assert names_of(samples) == [str(tmp_path / "flag.png")]
    np.testing.assert_allclose(inputs_of(samples), inputs_of(splits.train)[:1], rtol=1e-6)


def test_idx_images_are_resized_only_if_the_training_images_were(stripes, tmp_path):
    splits = read_splits(stripes, squares=Squares(16, 16))
    Image.fromarray(inputs_of(read_splits(stripes).test)[0, 0]).save(tmp_path / "first.png")
    assert inputs_of(splits.train).shape == (200, 3, 16, 16)
    for path in (stripes, stripes / "t10k-images-idx3-ubyte.gz", tmp_path / "first.png"):
        np.testing.assert_array_equal(inputs_of(read_to_predict(path, splits.encoding))[0], inputs_of(splits.test)[0])
    with pytest.raises(InputError, match=r"t10k-images.* 1x8x8 images, but the model takes 1x9x9"):
        read_to_score(stripes, stored_encoding("image", {"input_shape": [1, 9, 9], "white": 255.0}))


def test_arrays_are_read_for_a_run_trained_on_pictures(tmp_path):
    encoding = read_splits(write_pictures(tmp_path / "data", ["a/1.png", "b/1.png"])).encoding
    np.savez(tmp_path / "more.npz", x=np.full((4, 8, 8), 7, np.uint8), y=["a", "b", "b", "a"])
    assert read_to_score(tmp_path / "more.npz", encoding).labels.tolist() == ["a", "b", "b", "a"]
    np.testing.assert_array_equal(inputs_of(read_to_predict(tmp_path / "more.npz", encoding)), np.full((4, 1, 8, 8), 7))


@pytest.mark.parametrize("pixels", [np.uint8(51), np.float32(51), np.float32(0.2)])
def test_a_run_that_resized_its_arrays_can_predict_them(tmp_path, pixels):
    np.savez(tmp_path / "a.npz", x=np.full((2, 1, 8, 8), pixels), y=[0, 1])
    splits = read_splits(tmp_path / "a.npz", squares=Squares(16, 16))
    predicted = read_to_predict(tmp_path / "a.npz", reloaded(splits.encoding))
    for samples in (splits.train, predicted):
        np.testing.assert_array_equal(inputs_of(samples), np.full((2, 3, 16, 16), 51))


@pytest.mark.parametrize(("white", "pixels", "fix"), [(255, 0.5, "Multiply"), (1, 128.0, "Divide")])
def test_arrays_on_another_scale_than_in_training_get_a_warning(tmp_path, write_idx, caplog, white, pixels, fix):
    read_to_predict(
        write_idx(tmp_path / "a.idx", np.full((2, 8, 8), white / 2)),
        stored_encoding("image", {"input_shape": [1, 8, 8], "white": white}),
    )
    assert caplog.messages == []
    read_to_predict(
        write_idx(tmp_path / "a.idx", np.full((2, 8, 8), pixels)),
        stored_encoding("image", {"input_shape": [1, 8, 8], "white": white}),
    )
    assert f"{fix} them by 255" in caplog.text


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    content = bytearray(write_picture(tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.png.*limit of 150,000,000 pixels"):
        read(tmp_path / "a.png")


def test_postscript_is_never_opened(tmp_path):
    with pytest.raises(InputError, match="not a PNG"):
        read(write_picture(tmp_path / "a.jpg", format="EPS"))


@given(st.sampled_from(["PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF"]), st.integers(0, 400), st.binary(max_size=2))
def test_a_damaged_picture_is_decoded_or_refused(tmp_path_factory, format, place, damage):
    Image.fromarray(FLAG).save(file := io.BytesIO(), format)
    content, path = file.getvalue(), tmp_path_factory.getbasetemp() / "damaged.png"
    place %= len(content)
    path.write_bytes(content[:place] + (damage and damage + content[place + len(damage) :]))
    try:
        pixels = read(path)
    except InputError:
        return
    assert pixels.shape == (3, *FLAG.shape)


def test_real_photos_load_upright(shared_data):
    photos = [read(path, (3, 45, 60)) for path in sorted((shared_data / "formats/exif").glob("*.jpg"))]
    with Image.open(shared_data / "formats/exif/Landscape_1.jpg") as upright:
        expected = np.asarray(upright.resize((60, 45), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    assert len(photos) == 8
    # The first is brighter than the rest, and each shows its own number.
    assert min(np.corrcoef(photo.ravel(), expected.ravel())[0, 1] for photo in photos) > 0.98


def test_pngsuite_agrees_with_the_png_specification(shared_data):
    paths = sorted((shared_data / "formats/png").glob("*.png"))
    assert len(paths) == 15
    for path in paths:
        assert np.abs(read(path, (3, 32, 32)) - decode_by_specification(path.read_bytes())).max() < 2, path.name


def decode_by_specification(content):
    """A PNG reader that shares no code with Pillow, for files without interlacing."""
    chunks, place = {}, 8
    while place < len(content):
        size, name = struct.unpack_from(">I4s", content, place)
        chunks[name] = chunks.get(name, b"") + content[place + 8 : place + 8 + size]
        place += size + 12
    width, height, bits, kind = struct.unpack_from(">IIBB", chunks[b"IHDR"])
    channels = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}[kind]
    step = max(1, channels * bits // 8)
    lines = np.frombuffer(zlib.decompress(chunks[b"IDAT"]), np.uint8).reshape(height, -1)
    rows = np.pad(lines[:, 1:].astype(int), [(1, 0), (step, 0)])
    for y, x in np.ndindex(height, lines.shape[1] - 1):
        left, above, corner = rows[y + 1, x], rows[y, x + step], rows[y, x]
        paeth = min((left, above, corner), key=lambda value: abs(left + above - corner - value))
        rows[y + 1, x + step] = (
            rows[y + 1, x + step] + [0, left, above, (left + above) // 2, paeth][lines[y, 0]]
        ) % 256
    digits = np.unpackbits(rows[1:, step:].astype(np.uint8)).reshape(height, width, channels, bits)
    values = digits @ 2 ** np.arange(bits)[::-1]
    if kind == 3:
        return np.frombuffer(chunks[b"PLTE"], np.uint8).reshape(-1, 3)[values[..., 0]].transpose(2, 0, 1)
    values = values.transpose(2, 0, 1) / (2**bits - 1)
    return 255 * values if kind < 4 else 255 * values[:-1] * values[-1] + BACKGROUND * (1 - values[-1])


def test_squares_are_cut_from_the_centre_and_tiny_pictures_are_enlarged_less(tmp_path):
    pixels = np.zeros((20, 60), np.uint8)
    pixels[:, 15:45] = 200
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.fromarray(pixels).save(tmp_path / name / "1.png")
    inputs = inputs_of(read_splits(tmp_path, squares=Squares(64, 224)).train)
    assert (inputs.shape, inputs.min()) == ((2, 3, 96, 96), 200)
    assert [Squares(128, 224).shape_for((side, 900), 9)[1] for side in (8, 32, 40, 500)] == [128, 128, 160, 224]
    assert [Squares(128, 224, for_few=(9, 288)).shape_for((500, 500), count)[1] for count in (8, 9)] == [288, 224]
