"""Which addresses lie in a file that this process has mapped for itself alone. Only Linux tells."""

import os
from contextlib import suppress
from pathlib import Path

_latest = range(0)  # a model's weights come one after the other, and mostly from one file


def is_privately_mapped(address: int) -> bool:
    global _latest
    if address in _latest and os.path.lexists(f"/proc/self/map_files/{_latest.start:x}-{_latest.stop:x}"):
        return True
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            bounds, rights, _, _, inode, *_ = line.split()
            span = range(*(int(each, 16) for each in bounds.split(b"-")))
            if address in span and rights.endswith(b"p") and int(inode):
                _latest = span
                return True
    return False
