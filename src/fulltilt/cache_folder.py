"""Where decoded data and compiled kernels are kept."""

import atexit
import functools
import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    with suppress(OSError, RuntimeError):
        root = Path(home).expanduser().absolute() / "fulltilt"
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(root, os.W_OK):
            return root
    return _temporary_root(home)


@functools.cache
def _temporary_root(home: str) -> Path:
    logger.warning("%s cannot be written, so nothing is cached. Set XDG_CACHE_HOME to another folder.", home)
    root = tempfile.mkdtemp(prefix="fulltilt-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root)
