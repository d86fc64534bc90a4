"""Fixtures for the whole suite."""

import gzip
import os
import signal
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from fulltilt.cli.app import main

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")

# A fault in the engine must fail the test, and not fall back to PyTorch. The processes that tests start inherit this.
os.environ["FULLTILT_STRICT"] = "1"
# The methods that a Zen 3's timings choose, so that the tests take the same paths on every machine and in every run.
os.environ["FULLTILT_TIMINGS"] = str(Path(__file__).parent / "support" / "timings.json")
# The tests get a cache of their own, which must not hide the pretrained weights.
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")))

# A script's background jobs start with Ctrl-C ignored, and the tests that press it would then fail.
signal.signal(signal.SIGINT, signal.default_int_handler)

IDX_TYPE_CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}

# These compile, or start many processes. `scripts/test --quick` leaves them out.
SLOW = (
    *(
        "systems/",
        "native/",
        "compute/",
        "doctor/test_probe",
        "doctor/test_command",
        "cli/test_hosts",
        "cli/test_kinds",
        "tasks/test_information",
    ),
    *("training/test_workers", "training/test_resume", "training/test_strategies", "training/test_sync"),
    *("training/test_loader_processes", "engine/test_internals", "engine/test_extension"),
)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(SLOW):
            item.add_marker(pytest.mark.slow)
        if {"cuda", "accelerator"} & set(item.fixturenames):
            item.add_marker(pytest.mark.gpu)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Hands a test that is marked `own_process` to a fresh interpreter."""
    if not pyfuncitem.get_closest_marker("own_process") or os.environ.get("FULLTILT_TEST_IS_APART"):
        return None
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", pyfuncitem.nodeid.partition("@")[0]]
    environment = os.environ | {"FULLTILT_TEST_IS_APART": "1"}
    done = subprocess.run(command, cwd=pyfuncitem.config.rootpath, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    return True


@pytest.fixture(autouse=True)
def _private_state(tmp_path_factory, monkeypatch):
    """Keep the record of trusted model files, and the cache, out of the developer's home."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))


@pytest.fixture(autouse=True)
def _seeded():
    """`fit` draws its seed from torch's generator."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def mnist(shared_data):
    return shared_data / "mnist"


@pytest.fixture(scope="session")
def write_idx():
    """Writes an array as an IDX file, gzipped if the name ends in .gz."""

    def write(path, values):
        header = struct.pack(f">HBB{values.ndim}I", 0, IDX_TYPE_CODES[values.dtype.str[1:]], values.ndim, *values.shape)
        content = header + values.astype(values.dtype.newbyteorder(">")).tobytes()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content, mtime=0) if path.suffix == ".gz" else content)
        return path

    return write


@pytest.fixture(scope="session")
def write_split(write_idx):
    """Writes a split of noisy square images in which a bright row gives the class away. Returns them and the labels."""

    def write(folder, split, count, labels=(0, 1, 2), size=8, seed=0):
        random = np.random.default_rng([seed, count])
        classes = random.permutation(np.arange(count) % len(labels))
        images = random.integers(0, 80, (count, size, size), dtype=np.uint8)
        images[np.arange(count), 2 * classes] = 255
        names = np.array(labels, dtype=np.int32)[classes]
        write_idx(folder / f"{split}-images-idx3-ubyte.gz", images)
        write_idx(folder / f"{split}-labels-idx1-ubyte.gz", names)
        return images, names

    return write


@pytest.fixture
def stripes(tmp_path, write_split):
    """A folder of 200 training and 31 test images in three classes."""
    folder = tmp_path / "stripes"
    write_split(folder, "train", 200)
    write_split(folder, "t10k", 31)
    return folder


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str

    def assert_refused(self, *words):
        """Bad input gets status 2, and one line on stderr that has all of `words`."""
        assert (self.status, self.out) == (2, ""), self.err
        message = self.err.splitlines()[-1]
        assert message.lower().startswith("error: ")
        assert [word for word in words if str(word) not in message] == [], message


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Result(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def python(tmp_path):
    """Runs a fresh interpreter, in an empty folder, with extra environment variables as keywords."""

    def run(*arguments, **variables):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, input="", capture_output=True, encoding="utf-8"
        )
        return Result(done.returncode, done.stdout, done.stderr)

    return run
