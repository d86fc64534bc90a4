"""Which encoding a text file was saved in."""

import chardet

# The Thai model takes runs of digits for its own, and so claims ordinary Western tables.
_THAI = ("tis-620", "cp874")


def detect_encoding(content: bytes) -> str | None:
    """A Python codec, or None for binary data. The library reads only the start, so its ASCII may go on as UTF-8."""
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(content, encoding_era=era, exclude_encodings=_THAI, compat_names=False)["encoding"]
    return "utf-8" if found in ("ascii", "utf-8-sig") else found
