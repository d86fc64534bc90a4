"""Loads fulltilt's extension, which can crash, and lists the instruction sets that it can use here."""

# ruff: noqa: PTH118, PTH123, UP032, UP035
import contextlib
import importlib
import importlib.util
import os
from typing import Callable


def ask(tell: Callable[..., None]) -> None:
    spec = importlib.util.find_spec("fulltilt")
    if not spec or not spec.has_location:  # not the empty folder that an uninstall leaves
        return
    tell(installed=True)
    try:
        for folder in importlib.import_module("fulltilt").__path__:  # an editable install can have two
            note = os.path.join(folder, "_native_error.txt")
            with contextlib.suppress(OSError), open(note, encoding="utf-8", errors="replace") as file:
                tell(build_note=file.read(1 << 20))
        usable = importlib.import_module("fulltilt._native").usable_kernels()
        tell(instruction_sets=[kernels.name for kernels in usable])
    except (Exception, SystemExit) as error:
        tell(error="{}: {}".format(type(error).__name__, error))
