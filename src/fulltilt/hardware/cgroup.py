"""The CPU quota that a container or a service manager has put on this process (Linux cgroups v1 and v2)."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(proc: Path = Path("/proc/self")) -> float | None:
    """The tightest quota in cores, such as 1.5, or None where there is none."""
    quotas = (_quota_of(group) for group in _cpu_groups(proc))
    return min((quota for quota in quotas if quota is not None), default=None)


def _cpu_groups(proc: Path) -> Iterator[Path]:
    """The folders of this process's group and of its visible ancestors, whose quotas bind it too."""
    group_paths = {}
    for line in _read(proc / "cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            group_paths["cgroup2"] = PurePosixPath(path)
        elif "cpu" in controllers.split(","):
            group_paths["cgroup"] = PurePosixPath(path)

    for line in _read(proc / "mountinfo").splitlines():
        mount, _, source = (half.split() for half in line.partition(" - "))
        if len(mount) < 5 or not source or source[0] not in group_paths:
            continue
        root, mount_point = _unescape(mount[3]), Path(_unescape(mount[4]))
        group = group_paths[source[0]]
        # A container may see its own group mounted as the root, while /proc still gives the host's path.
        below = group.relative_to(root).parts if group.is_relative_to(root) else ()
        for depth in range(len(below) + 1):
            yield mount_point.joinpath(*below[:depth])


def _quota_of(group: Path) -> float | None:
    fields = _read(group / "cpu.max").split()
    if not fields:
        fields = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
    try:
        quota, period = map(int, fields)
    except ValueError:  # "max", or a group without the CPU controller
        return None
    return quota / period if quota > 0 and period > 0 else None


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
