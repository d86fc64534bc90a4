import errno
import os
import tracemalloc
from unittest.mock import Mock

import numpy as np
import pytest
from data_sets import read_splits
from media import levels, write_picture, write_pictures

from fulltilt import cache, progress
from fulltilt.data.formats import pictures
from fulltilt.errors import FulltiltError
from fulltilt.kinds.decoding import decode_all


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "fulltilt"


@pytest.fixture
def data(tmp_path):
    return write_pictures(tmp_path / "data", ["a/1.png", "b/1.png"])


def entries(root):
    return [path for path in root.iterdir() if path.name != "locks"]


def fill(folder):
    (folder / "data").write_bytes(bytes(1000))


def test_a_second_read_opens_no_picture_and_still_names_the_bad_ones(data, monkeypatch, caplog):
    (data / "a/bad.png").touch()
    first = read_splits(data)
    monkeypatch.delattr(pictures, "_open")
    second = read_splits(data)
    assert isinstance(second.train.inputs, np.memmap)
    assert (second.encoding, levels(second.train)) == (first.encoding, levels(first.train))
    assert caplog.text.count("bad.png: it is empty") == 2


def test_changed_added_moved_and_removed_files_are_noticed(data, root):
    file = write_picture(data / "a/1.png", 5, format="BMP")
    read_splits(data)
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # the same size and date, as `cp -p` can leave
        os.utime(write_picture(file, 7, format="BMP"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert levels(read_splits(data).train) == [("a", 7), ("b", 1)]
    write_picture(data / "b/2.png", 9)
    assert levels(read_splits(data).train) == [("a", 7), ("b", 1), ("b", 9)]
    (data / "b/1.png").rename(data / "a/0.png")
    file.unlink()
    assert levels(read_splits(data).train) == [("a", 1), ("b", 9)]
    assert len(entries(root)) == 2  # the headers, and the pictures


def test_another_version_is_built_again(monkeypatch):
    first = cache.cached("a", [], fill)
    monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    assert cache.cached("a", [], fill) != first


@pytest.mark.parametrize("name", ["inputs", "index.json", "headers"])
def test_a_damaged_entry_is_built_again(data, root, name):
    read_splits(data)
    next(root.rglob(name)).write_bytes(b"x")
    assert levels(read_splits(data).train) == [("a", 0), ("b", 1)]


@pytest.mark.parametrize(
    ("error", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), FulltiltError)]
)
def test_an_interrupted_build_leaves_nothing(root, error, raised):
    def stop(folder):
        fill(folder)
        raise error

    with pytest.raises(raised):
        cache.cached("a", [], stop)
    assert entries(root) == []


def test_what_a_killed_run_left_is_cleared_away(root, python):
    python("-c", "import os; from fulltilt.cache import cached; cached('a', [], lambda _: os._exit(1))")
    [partial] = entries(root)
    os.utime(partial, (0, 0))
    entry = cache.cached("a", [], fill)
    assert entries(root) == [entry.parent]


def test_two_runs_that_build_at_once_share_one_entry(root, python):
    def let_another_run_finish_first(folder):
        fill(folder)
        python("-c", "from fulltilt.cache import cached; cached('a', [], lambda at: (at / 'first').touch())")

    entry = cache.cached("a", [], let_another_run_finish_first)
    assert [file.name for file in entry.iterdir()] == ["first"]
    assert len(entries(root)) == 1


def test_past_the_limit_the_least_recently_used_go_but_none_in_use(root, monkeypatch, python):
    monkeypatch.setenv("FULLTILT_CACHE_GIB", str(2500 / 2**30))
    used, idle = cache.cached("used", [], fill), cache.cached("idle", [], fill)
    for entry in (used, idle):
        os.utime(entry.parent / "size", (0, 0))
    cache.cached("used", [], fill)
    cache._held.clear()
    (root / "notes").mkdir()
    new = cache.cached("new", [], fill)
    assert (used.exists(), idle.exists(), new.exists()) == (True, False, True)
    python("-c", "from fulltilt.cache import cached; cached('other', [], print)", FULLTILT_CACHE_GIB="0")
    assert (used.exists(), new.exists(), (root / "notes").exists()) == (False, True, True)


def test_an_entry_stays_until_the_last_run_that_uses_it_is_gone(root, monkeypatch, python):
    monkeypatch.setenv("FULLTILT_CACHE_GIB", "0")
    shared = cache.cached("shared", [], fill)
    other = "import os; from fulltilt.cache import cached; cached('shared', [], None); os._exit(0)"
    assert python("-c", other).status == 0
    cache.cached("b", [], fill)
    assert shared.exists()
    cache._held.clear()
    last = cache.cached("c", [], fill)
    assert entries(root) == [last.parent]
    assert len(list(root.glob("locks/*.*"))) == 1


def test_a_long_build_is_not_taken_for_a_killed_one(python):
    def slow(folder):
        os.utime(folder.parent, (0, 0))
        assert python("-c", "from fulltilt.cache import cached; cached('other', [], print)").status == 0
        fill(folder)

    assert (cache.cached("a", [], slow) / "data").exists()


def test_only_the_latest_kernels_are_kept_and_they_never_push_out_data(monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 2)
    monkeypatch.setattr(cache, "_MOST_HELD", 3)
    data = cache.cached("data", [], fill)
    kernels = []
    for used, name in enumerate("abc"):
        kernels.append(cache.compiled_file([name], lambda file: file.write_bytes(b"code")))
        os.utime(kernels[-1].parents[1] / "size", (used, used))
    monkeypatch.setenv("FULLTILT_CACHE_GIB", "0")
    cache.cached("more", [], fill)
    assert [path.exists() for path in (data, *kernels)] == [True, False, True, True]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_still_caches(root, monkeypatch, code):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(code, "no locks")))
    cache.cached("a", ["old"], fill)
    entry = cache.cached("a", ["new"], fill)
    assert cache.cached("a", ["new"], None) == entry
    assert entries(root) == [entry.parent]


def test_without_a_writable_cache_reading_still_works(data, monkeypatch, caplog):
    cache._temporary_folder.cache_clear()
    monkeypatch.setenv("XDG_CACHE_HOME", str(data / "a/1.png"))
    assert len(read_splits(data).train) == 2
    assert "XDG_CACHE_HOME" in caplog.text


def test_decoding_keeps_order_and_holds_little_in_memory(monkeypatch, capsys):
    def decode(index):
        return np.full(5000, index, np.int32)

    monkeypatch.setattr("fulltilt.data.parallel.available_cores", lambda: 2)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    decode_all("imports what it needs", tuple, 2, decode)
    assert "reading 2 samples: 100%" in capsys.readouterr().err
    monkeypatch.setattr(progress, "_LINE_SECONDS", 60)
    tracemalloc.start()
    inputs = decode_all("many", tuple, 2000, decode)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert inputs[:, -1].tolist() == list(range(2000))
    assert peak < inputs.nbytes / 10


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr("rich.console.Console.is_terminal", True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_BAR_SECONDS", 0)
    with progress.progress("reading [a]", 4) as advance_to:
        advance_to(2)
    drawn = capsys.readouterr().err
    assert "reading [a]" in drawn
    assert "50%" in drawn
