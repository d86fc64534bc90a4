import io
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from data_sets import names_of, read_splits
from hypothesis import given
from hypothesis import strategies as st
from media import levels, write_pictures

from fulltilt.data.discovery.folder import Folder
from fulltilt.data.formats import archives
from fulltilt.data.formats.archives import unpacked
from fulltilt.errors import InputError
from fulltilt.kinds.reading import read_to_predict


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def write_tar(path, files):
    """A (type, target) in place of the content makes a link."""
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (member.type, member.linkname), content = content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def contents(folder):
    return {name: (folder / name).read_bytes() for name in Folder(folder).names}


@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize("packing", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_reads_as_its_folder_does_and_keeps_its_name(tmp_path, packing, renamed, caplog):
    folder = write_pictures(tmp_path / "pets", ["cat/1.png", "dög/1.png"])
    archive = tmp_path / shutil.make_archive(tmp_path / "pets", packing, tmp_path, "pets")
    if renamed:
        archive = archive.rename(tmp_path / "download (1)")
    splits = read_splits(archive)
    assert levels(splits.train) == levels(read_splits(folder).train) == [("cat", 0), ("dög", 1)]
    assert splits.train.source == str(archive)
    assert names_of(read_to_predict(archive, splits.encoding))[0] == str(archive / "pets/cat/1.png")


def test_messages_speak_of_the_archive(tmp_path):
    archive = write_zip(tmp_path / "a.zip", {"cat/1.png": b"", "dog/2.png": b""})
    with pytest.raises(InputError) as refusal:
        read_splits(archive)
    assert f"{archive / 'cat/1.png'}: it is empty" in str(refusal.value)


def test_other_paths_are_left_alone(tmp_path, write_idx):
    np.savez(tmp_path / "a.npz", x=[1])
    book = write_zip(tmp_path / "a.xlsx", {"[Content_Types].xml": b""})
    blank = write_idx(tmp_path / "images.gz", np.zeros((9, 28, 28), np.uint8))
    for path in [tmp_path, tmp_path / "a.npz", book, blank, tmp_path / "absent.zip"]:
        assert unpacked(path) == path


def test_a_changed_archive_is_unpacked_again(tmp_path):
    first = unpacked(write_zip(tmp_path / "a.zip", {"one": b"1"}))
    assert unpacked(tmp_path / "a.zip") == first
    assert contents(unpacked(write_zip(tmp_path / "a.zip", {"other": b"2"}))) == {"other": b"2"}
    assert not first.exists()


def test_names_from_windows_and_macos_are_understood(tmp_path):
    archive = write_zip(tmp_path / "a.zip", {"cat\\": b"", "cat\\1": b"1", "dXXg/2": b"2", "__MACOSX/cat/._1": b""})
    archive.write_bytes(archive.read_bytes().replace(b"dXXg", "dög".encode()))
    assert contents(unpacked(archive)) == {"cat/1": b"1", "dög/2": b"2"}


def test_names_in_the_old_dos_encoding_are_understood(tmp_path):
    archive = write_zip(tmp_path / "old.zip", {"cafX/1": b"1"})
    archive.write_bytes(archive.read_bytes().replace(b"cafX", "café".encode("cp437")))
    assert contents(unpacked(archive)) == {"café/1": b"1"}


@pytest.mark.parametrize("write", [write_zip, write_tar])
@pytest.mark.parametrize("name", ["../out", "a/../../out", "..\\out", "{}/out", "C:\\out"])
def test_a_name_that_leads_outside_is_refused(tmp_path, write, name):
    with pytest.raises(InputError, match="outside the archive's folder"):
        archives.unpack(write(tmp_path / "a", {name.format(tmp_path): b"x"}), tmp_path / "files")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a", "files"]


def test_links_become_copies_and_never_lead_outside(tmp_path, caplog):
    (tmp_path / "private").write_bytes(b"private")
    files = {
        "a/file": b"1",
        "b/soft": (tarfile.SYMTYPE, "../a/file"),
        "b/hard": (tarfile.LNKTYPE, "a/file"),
        "door": (tarfile.SYMTYPE, str(tmp_path)),
        "door/written": b"2",
        "stolen": (tarfile.LNKTYPE, str(tmp_path / "private")),
    }
    folder = unpacked(write_tar(tmp_path / "a.tar", files))
    assert contents(folder) == {"a/file": b"1", "b/hard": b"1", "b/soft": b"1", "door/written": b"2"}
    assert not (tmp_path / "written").exists()
    assert "left out: door, stolen" in caplog.text


@pytest.mark.parametrize("write", [write_zip, write_tar])
@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 1500), ("MAX_FILES", 1)])
def test_an_archive_past_a_limit_is_refused(tmp_path, monkeypatch, write, limit, value):
    monkeypatch.setattr(archives, limit, value)
    with pytest.raises(InputError, match="unpacks to more than a limit"):
        unpacked(write(tmp_path / "a.zip", {"a": bytes(1000), "b": bytes(1000)}))


def test_a_small_archive_that_declares_gigabytes_is_refused_before_writing(tmp_path):
    member = tarfile.TarInfo("huge")
    member.size = 2 << 30
    (tmp_path / "a.tar").write_bytes(member.tobuf() + bytes(1024))
    with pytest.raises(InputError, match="200 times the archive's size"):
        unpacked(tmp_path / "a.tar")


def test_a_password_is_named(tmp_path):
    archive = write_zip(tmp_path / "a.zip", {"a": b"1"})
    content = bytearray(archive.read_bytes())
    content[content.index(b"PK\1\2") + 8] |= 1
    archive.write_bytes(content)
    with pytest.raises(InputError, match="needs a password"):
        unpacked(archive)


@given(write=st.sampled_from([write_zip, write_tar]), cut=st.integers(0, 3500))
def test_a_cut_off_archive_is_never_taken_for_whole(tmp_path_factory, write, cut):
    folder, files = tmp_path_factory.mktemp("cut"), {name: name.encode() * 100 for name in "abc"}
    whole = write(folder / "a", files).read_bytes()
    (folder / "a").write_bytes(whole[: cut % len(whole)])
    with pytest.raises(InputError, match="cut off"):
        archives.unpack(folder / "a", folder / "files")


@given(write=st.sampled_from([write_zip, write_tar]), place=st.integers(0, 2000), value=st.integers(0, 255))
def test_a_damaged_archive_is_unpacked_whole_or_refused(tmp_path_factory, write, place, value):
    folder = tmp_path_factory.mktemp("damaged")
    content = bytearray(write(folder / "a", {"a/b": b"1" * 50, "c": b"2" * 50}).read_bytes())
    content[place % len(content)] = value
    (folder / "a").write_bytes(content)
    try:
        archives.unpack(folder / "a", folder / "files")
    except InputError:
        return
    assert [len(content) for content in contents(folder / "files").values()] == [50, 50]
