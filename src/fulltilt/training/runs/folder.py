"""The folder that a run is stored in. docs/runs.md describes the format."""

import json
import os
import shutil
import time
from contextlib import suppress
from glob import escape
from itertools import count
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from filelock import BaseFileLock, Timeout
from torch import Tensor, nn

from fulltilt import __version__
from fulltilt.cache import take_lock
from fulltilt.errors import InputError
from fulltilt.training.runs.settings import FORMAT_VERSION, SETTINGS_FILE, damaged, read_settings

_WEIGHTS = "weights.safetensors"
_LOCK = ".lock"
_TRIES_ON_WINDOWS = 20


class RunFolder:
    """A run's settings and weights. Each is replaced in one move, so a crash never leaves half a file."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path = path
        self.settings = settings
        self.is_new = not settings
        self._lock: BaseFileLock | None = None

    @classmethod
    def create(cls, path: Path) -> Self:
        """Claim a new or empty folder."""
        require_unused(path)
        try:
            path.mkdir(parents=True, exist_ok=True)
            (path / SETTINGS_FILE).touch(exist_ok=False)  # of two runs started at once, only one gets it
        except OSError as error:
            raise _cannot_create(path, error) from None
        run = cls(path, {})
        run.update(format_version=FORMAT_VERSION, fulltilt_version=__version__)
        return run

    @classmethod
    def reopen(cls, path: Path) -> Self:
        """The run that is there, or a new one if there is none or it was killed before its first write."""
        file = path / SETTINGS_FILE
        if file.is_file() and file.stat().st_size:
            return cls.open(path)
        if path.is_dir():
            leftovers = {file, _partial_of(file)}
            if set(path.iterdir()) - leftovers - {path / _LOCK}:
                raise InputError(f"{path} is not a run, so it cannot be resumed. Choose another folder.")
            for leftover in leftovers:
                leftover.unlink(missing_ok=True)
        return cls.create(path)

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(path, read_settings(path))

    @property
    def settings_file(self) -> Path:
        return self.path / SETTINGS_FILE

    @property
    def has_weights(self) -> bool:
        return (self.path / _WEIGHTS).exists()

    def lock(self) -> None:
        """Keep other processes from training this run, until `unlock` or this one's end."""
        try:
            self._lock = take_lock(self.path / _LOCK)
        except Timeout:
            raise InputError(f"Another process is training {self.path}. Wait for it to end, or stop it.") from None

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def discard(self, written: list[Path]) -> None:
        self.unlock()
        with suppress(OSError):
            for path in written:
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            self.path.rmdir()

    def update(self, **sections: object) -> None:
        self.settings.update(sections)
        self.write(SETTINGS_FILE, (json.dumps(self.settings, indent=2) + "\n").encode())

    def save_weights(self, model: nn.Module, file: str = _WEIGHTS) -> None:
        # Copies, because safetensors refuses tied weights and strided tensors.
        tensors = {
            name: tensor.to("cpu", copy=True).contiguous()
            for name, tensor in model.state_dict().items()
            if isinstance(tensor, Tensor)
        }
        self.write(file, safetensors.torch.save(tensors))

    def load_weights(self, model: nn.Module) -> None:
        file = self.path / _WEIGHTS
        if not file.is_file():
            raise InputError(f"{file} is missing. Wait for the run to end or, if it was killed, resume it.")
        try:
            model.load_state_dict(safetensors.torch.load(file.read_bytes()))
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise damaged(file, error) from None

    def write(self, name: str, content: bytes) -> None:
        write_whole(self.path / name, content)


def write_whole(path: Path, content: bytes) -> None:
    """Replace the file in one move, so that a crash or a full disk never leaves half of it."""
    partial = _partial_of(path)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _replace(new: Path, old: Path) -> None:
    """Windows refuses while the file is open elsewhere, as it is for a moment in a virus scanner or an indexer."""
    for _ in range(_TRIES_ON_WINDOWS if os.name == "nt" else 0):
        with suppress(PermissionError):
            new.replace(old)
            return
        time.sleep(0.1)
    new.replace(old)


def _partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def numbered_runs(stem: Path) -> list[Path]:
    """Those of stem-1, stem-2 and so on that exist, the last first."""
    suffixes = (path.name.removeprefix(f"{stem.name}-") for path in stem.parent.glob(f"{escape(stem.name)}-*"))
    numbers = sorted((int(suffix) for suffix in suffixes if suffix.isdecimal()), reverse=True)
    return [stem.with_name(f"{stem.name}-{number}") for number in numbers]


def new_numbered_run(stem: Path) -> Path:
    """Make the first of them that does not exist."""
    numbers_left = count(1)
    while True:
        path = stem.with_name(f"{stem.name}-{next(numbers_left)}")
        try:
            path.mkdir(parents=True)
        except OSError as error:
            if not os.path.lexists(path):
                raise _cannot_create(path, error) from None
        else:
            return path


def require_unused(path: Path) -> None:
    try:
        is_used = path.exists() and (not path.is_dir() or any(file.name != _LOCK for file in path.iterdir()))
    except OSError as error:
        raise _cannot_create(path, error) from None
    if is_used:
        raise InputError(
            f"{path} already exists, and a run never overwrites. Choose another folder, or go on with the run in it "
            "with --resume (in Python, resume=True)."
        )


def _cannot_create(path: Path, error: OSError) -> InputError:
    return InputError(f"The run folder {path} cannot be made: {error.strerror}. Choose another folder.")
