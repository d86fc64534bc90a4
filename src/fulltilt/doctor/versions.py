"""Version numbers as tools print them. Text that cannot be read gives an empty version, which is false."""

import re
from typing import Self

_LEADING_NUMBERS = re.compile(r"\s*[vV]?([0-9]{1,9}(?:\.[0-9]{1,9}){0,4})(?![0-9])")


class Version(tuple[int, ...]):
    """Compares by its numbers, and prints as it was written: a driver is 450.80.02, not 450.80.2."""

    _text: str

    def __new__(cls, text: str | None = None) -> Self:
        match = _LEADING_NUMBERS.match(text or "")
        version = super().__new__(cls, map(int, match[1].split(".")) if match else ())
        version._text = match[1] if match else "of unknown version"
        return version

    def __str__(self) -> str:
        return self._text

    @property
    def major(self) -> int:
        return self[0] if self else 0

    @property
    def release(self) -> "Version":
        """Major and minor."""
        return Version(".".join(map(str, self[:2])))

    def is_below(self, other: "Version") -> bool:
        """As far as both are known: 8 is not below 8.1, and an unknown version is below nothing."""
        return self[: len(other)] < other[: len(self)]

    def is_within(self, first: "Version", last: "Version") -> bool:
        return bool(self) and not self.is_below(first) and not last.is_below(self)


def cuda_in_name(name: str) -> Version:
    """From cu118, cuda92, cuda12x, -cu12 or cuda11.cudnn86."""
    match = re.search(r"(?:^|[-+])cu(?:da)?([0-9]{2,3})(?![0-9])", name)
    if match is None:
        return Version()
    digits = match[1]
    is_major_alone = len(digits) == 2 and digits < "70"
    return Version(digits if is_major_alone else f"{digits[:-1]}.{digits[-1]}")


def cudnn_version(text: str | None) -> Version:
    """Also from the single number that cuDNN reports, such as 8902 or 91002."""
    version = Version(text)
    if len(version) != 1 or version.major < 1000:
        return version
    major, rest = divmod(version.major, 1000 if version.major < 10000 else 10000)
    return Version(f"{major}.{rest // 100}.{rest % 100}")


def is_prerelease(text: str | None) -> bool:
    return re.match(r"[0-9.]+-?(a|b|rc|dev)", text or "") is not None
