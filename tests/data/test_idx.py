import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fulltilt.data.formats.idx import read_idx, read_images, read_labels
from fulltilt.errors import InputError

ARRAYS = arrays.arrays(
    st.sampled_from(["u1", "i1", "i2", "i4", "f4", "f8"]),
    arrays.array_shapes(max_dims=4, max_side=4),
    elements={"allow_nan": False, "allow_infinity": False},
)
NAMES = st.sampled_from(["values", "values.gz"])
IMAGES = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("idx")


def test_bytes_are_read_as_the_format_defines_them(tmp_path):
    file = tmp_path / "values"
    file.write_bytes(bytes.fromhex("0000 0b 02  00000001 00000002  0102 fffe"))
    assert read_idx(file).tolist() == [[258, -2]]


@given(ARRAYS, NAMES)
def test_every_type_and_shape_is_read_back(folder, write_idx, values, name):
    np.testing.assert_array_equal(read_idx(write_idx(folder / name, values)), values, strict=True)


@given(ARRAYS, NAMES, st.data())
def test_a_file_cut_off_anywhere_is_refused(folder, write_idx, values, name, data):
    file = write_idx(folder / name, values)
    content = file.read_bytes()
    file.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    with pytest.raises(InputError, match=f"{name} is (cut off|a damaged gzip file)"):
        read_idx(file)


@given(ARRAYS, NAMES, st.data())
def test_a_changed_byte_is_refused_or_changes_one_value(folder, write_idx, values, name, data):
    file = write_idx(folder / name, values)
    content = bytearray(file.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    file.write_bytes(content)
    try:
        read = read_idx(file)
    except InputError:
        return
    assert read.nbytes == values.nbytes
    assert (read.view(values.dtype) != values).sum() <= (0 if name.endswith(".gz") else 1)


def test_gzip_is_known_by_content_not_by_name(tmp_path, write_idx):
    packed = write_idx(tmp_path / "a.gz", IMAGES).rename(tmp_path / "packed")
    plain = write_idx(tmp_path / "b", IMAGES).rename(tmp_path / "plain.gz")
    assert read_idx(packed).tolist() == read_idx(plain).tolist() == IMAGES.tolist()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n<!DOCTYPE html><html>", "a web page"),
        (b"PK\x03\x04 and so on", "a zip archive"),
        (b"version 1\noid sha256:0", "Git LFS"),
        (gzip.compress(gzip.compress(b"\0\0\x08\x01")), "gzipped twice"),
        (b"\x89PNG\r\n", "starts with 89 50 4e 47"),
        (struct.pack("<4I", 0x803, 1, 1, 1) + b"\0", "starts with 03 08 00 00"),
        (struct.pack(">4I", 0x803, 0, 28, 28), "empty"),
        (struct.pack(">4I", 0x803, 2**31, 2**31, 28), "over the limit"),
        (struct.pack(">2I", 0x801, 2) + b"abc", "more data follows"),
        (struct.pack(">2If", 0xD01, 1, float("nan")), "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, content, cause):
    file = tmp_path / "download"
    file.write_bytes(content)
    with pytest.raises(InputError, match=f"download.*{cause}"):
        read_idx(file)


def test_colour_images_come_out_channels_first(tmp_path, write_idx):
    first = np.arange(120, dtype=np.uint8).reshape(2, 3, 4, 5)
    for stored in (first, first.transpose(0, 2, 3, 1)):
        np.testing.assert_array_equal(read_images(write_idx(tmp_path / "images", stored)), first)


def test_images_and_labels_are_not_taken_for_each_other(tmp_path, write_idx):
    with pytest.raises(InputError, match="swapped"):
        read_labels(write_idx(tmp_path / "labels", IMAGES))
    with pytest.raises(InputError, match="swapped"):
        read_images(write_idx(tmp_path / "images", IMAGES.ravel()))


def test_labels_may_be_floats_only_if_whole(tmp_path, write_idx):
    assert read_labels(write_idx(tmp_path / "labels", np.array([[1.0], [-2.0]]))).tolist() == [1, -2]
    with pytest.raises(InputError, match="whole numbers"):
        read_labels(write_idx(tmp_path / "labels", np.array([1.0, 2.5])))
