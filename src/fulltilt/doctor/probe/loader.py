"""Where the system's loader looks for a library, and in which order."""

import re

from fulltilt.doctor.probe.machine import Machine


class Loader:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._cached: list[str] = []
        if machine.is_windows:
            self._before_cache, self._after_cache = [machine.system32(), *machine.folders_in("PATH")], []
        else:
            self._before_cache = machine.folders_in("LD_LIBRARY_PATH")
            self._after_cache = [f"/usr/lib/{machine.architecture}-linux-gnu", "/usr/lib64", "/usr/lib"]
            for ldconfig in machine.programs("ldconfig", "/sbin", "/usr/sbin")[:1]:
                self._cached = libraries_in_cache(machine.run(ldconfig, "-p").output)

    def find(self, pattern: str) -> list[str]:
        """The files with such a name that it can find, the winner first.

        The cache lists files and not folders: a library that was copied in after the last ldconfig is not found.
        """
        machine = self._machine

        def inside(folders: list[str]) -> list[str]:
            return [machine.join(folder, name) for folder in folders for name in machine.names(folder, pattern)]

        cached = [path for path in self._cached if re.fullmatch(pattern, path.rpartition("/")[2])]
        return [*inside(self._before_cache), *filter(machine.exists, cached), *inside(self._after_cache)]

    def folders_with(self, pattern: str) -> list[str]:
        return self._machine.distinct(map(self._machine.paths.dirname, self.find(pattern)))

    def cached_folders(self) -> list[str]:
        return self._machine.distinct(dict.fromkeys(path.rpartition("/")[0] for path in self._cached))


def libraries_in_cache(listing: str) -> list[str]:
    """The 64-bit ones in the output of `ldconfig -p`."""
    return re.findall(r"^\s+\S+ \([^)\n]*64[^)\n]*\) => (/.*)$", listing, re.MULTILINE)


def library_folders(machine: Machine, root: str) -> list[str]:
    """Those in which a toolkit, a conda environment or an unpacked archive keeps its libraries."""
    if machine.is_windows:
        patterns = ["bin", "bin/x64"]
    else:
        patterns = ["lib64", "lib", "targets/*/lib", f"lib/{machine.architecture}-linux-gnu"]
    return machine.distinct([*(folder for pattern in patterns for folder in machine.glob(root, pattern)), root])


def root_above(folder: str) -> str:
    """The reverse of `library_folders`."""
    below = r"(?i)[\\/](targets/[^/]+/lib|lib/[^/]+-linux-gnu|lib64|lib|bin(\\[\d.]+)?(\\x64)?)$"
    return re.sub(below, "", folder) or "/usr"


def is_in_wheel(path: str) -> bool:
    return re.search(r"[\\/](site|dist)-packages[\\/]", path) is not None


def conda_roots(machine: Machine, prefix: str) -> list[str]:
    """Of the environment that is examined."""
    return [machine.join(prefix, "Library") if machine.is_windows else prefix]


def conda_version(machine: Machine, root: str, package: str) -> str | None:
    """`package` is a regular expression."""
    records = machine.join(root, "../conda-meta" if machine.is_windows else "conda-meta")
    names = machine.names(records, rf"({package})-\d[\d.]*-[^-]*\.json")
    return names[0].split("-")[-2] if names else None
