"""What a file holds, by the ending of its name or by how it starts, and why one does not decode."""

import re
from pathlib import Path
from typing import Literal

Kind = Literal["image", "audio", "signal", "table"]
# The kinds of which each file is one sample, and what such files are called.
FILE_KINDS: dict[Kind, str] = {"image": "pictures", "audio": "audio clips"}

_ENDINGS = {
    # Formats that cannot be decoded are here too, so that their files are named as unreadable, with the fix.
    "image": "png jpg jpeg jpe jfif bmp tif tiff webp gif pbm pgm ppm pnm avif heic heif",
    "audio": "wav wave flac ogg oga opus mp3 aif aiff aifc au caf m4a aac wma",
    # Of one data set that is saved in several formats, the first is read.
    "ts": "ts",
    "table": "tsv csv tab xlsx xlsm txt data train test dat parquet arff jsonl ndjson json feather arrow",
    "arrays": "npz npy mat",
    "recording": "edf hea",
}
FORM_OF = {ending: form for form, endings in _ENDINGS.items() for ending in endings.split()}
_UNREAD = {
    "old Excel": "xls xlsb",
    "OpenDocument": "ods",
    "Numbers": "numbers",
    "SPSS, Stata and SAS": "sav dta sas7bdat xpt",
    "R": "rds rda rdata",
    "pickle": "pkl pickle joblib pt pth",
    "HDF5 and NetCDF": "h5 hdf5 hdf nc",
    "SQLite": "db sqlite sqlite3",
    "LIBSVM": "libsvm svm",
    "TFRecord": "tfrecord tfrecords",
    "Avro and ORC": "avro orc",
    "XML": "xml",
    "DICOM and NIfTI": "dcm dicom nii",
    "BDF, GDF, FIF and BrainVision": "bdf gdf fif vhdr",
    "video": "mp4 avi mov mkv webm",
    "7z and RAR": "7z rar",
}
UNREAD_FORMATS = {ending: name for name, endings in _UNREAD.items() for ending in endings.split()}
_SIGNATURES: dict[Kind, bytes] = {
    "image": rb"\x89PNG|\xff\xd8\xff|BM....\0\0\0\0|II\*\0|MM\0\*|RIFF....WEBP|GIF8[79]a|....ftyphei",
    "audio": rb"(RIFF|RF64)....WAVE|fLaC|OggS|ID3[\2-\4]|\xff[\xfb\xf3\xe3]|FORM....AIF",
}
_OTHER_CONTENT = {
    rb"\Z": "it is empty",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "it is a web page, as a failed download leaves",
    rb"version (https|1\s+oid)": "it is a Git LFS pointer; run `git lfs pull`",
    rb"PK\x03\x04": "it is a zip archive or a workbook; give it its own ending",
    rb"\xd0\xcf\x11\xe0": "it is an old Excel workbook; save it as .xlsx or CSV",
    rb"\x1f\x8b": "it is gzipped twice; unpack it once with gunzip",
    rb"....ftyp(hei|hev|mif)": "it is a HEIC picture that is cut off or damaged",
    rb"....ftyp(M4A|mp4|iso|3gp)|\x1aE\xdf\xa3": "it is an M4A, MP4 or WebM file; convert it to WAV or FLAC",
}

Content = Path | bytes  # a file, or its bytes if a table holds them


class UnreadableError(Exception):
    """A file does not decode. The message is the cause, as a phrase."""


def ending_of(name: str) -> str:
    _, dot, ending = name.rpartition("/")[2].lower().removesuffix(".gz").rpartition(".")
    return ending.strip() if dot else ""


def form_by_ending(name: str) -> str | None:
    """One of FILE_KINDS, or table, ts, arrays or recording."""
    return FORM_OF.get(ending_of(name))


def kind_by_content(content: Content) -> Kind | None:
    try:
        start = _start_of(content)
    except OSError:
        return None
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, start, re.DOTALL)), None)


def other_content(content: Content) -> str | None:
    """What a file is instead of what its name says, if its first bytes show it."""
    try:
        start = _start_of(content)
    except OSError as error:
        return str(error.strerror).lower()
    return next((cause for pattern, cause in _OTHER_CONTENT.items() if re.match(pattern, start, re.DOTALL)), None)


def _start_of(content: Content) -> bytes:
    if isinstance(content, bytes):
        return content[:64]
    with content.open("rb") as file:
        return file.read(64)
