"""Lists an environment's packages. Python has importlib.metadata only from 3.8."""

# ruff: noqa: PTH118, PTH120, PTH123, PTH208, UP006, UP035
import importlib.util
import os
import re
import sys
from typing import Callable, Iterator, Tuple


def ask(tell: Callable[..., None], *frameworks: str) -> None:
    tell(version="{}.{}.{}".format(*sys.version_info), prefix=sys.prefix)
    # Backwards, so that the first on the path wins.
    tell(versions=dict(package for folder in reversed(sys.path) for package in packages_in(folder)))
    importable, version_files = [], {}
    for name in frameworks:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and spec.has_location:  # not the empty folder that an uninstall leaves
            importable.append(name)
            if name in ("torch", "torchvision"):
                version_files[name] = read(os.path.join(os.path.dirname(spec.origin), "version.py"))
    tell(importable=importable, version_files=version_files)


def packages_in(folder: str) -> Iterator[Tuple[str, object]]:
    try:
        entries = sorted(os.listdir(folder))
    except OSError:
        return
    for entry in entries:
        named = re.match(r"([^-]+)(?:-([^-]+).*)?\.(?:dist|egg)-info$", entry)
        if named:
            path = os.path.join(folder, entry)
            metadata = read(os.path.join(path, "METADATA")) or read(os.path.join(path, "PKG-INFO")) or read(path)
            version = re.search(r"^Version: *(\S+)", metadata, re.MULTILINE)
            yield re.sub(r"[_.]+", "-", named.group(1)).lower(), version.group(1) if version else named.group(2)


def read(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(4096)
    except OSError:
        return ""
