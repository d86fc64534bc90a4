"""From what the user passed, a path or text, to a kernel's source."""

import os
import re
from pathlib import Path

from fulltilt.compute.kernels.program import Language, Source
from fulltilt.errors import InputError
from fulltilt.text_encodings import detect_encoding

MOST_BYTES = 4 << 20

_LANGUAGE_OF: dict[str, Language] = {".cu": "cuda", ".cuh": "cuda", ".cl": "opencl", ".ptx": "ptx"}
# Code from a web page or a PDF brings spaces that no compiler knows.
_PASTED = {
    **dict.fromkeys([0xA0, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000], " "),
    **dict.fromkeys([0x200B, 0x2060, 0xFEFF], ""),
}
_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)


def is_path(given: object) -> bool:
    if not isinstance(given, str):
        return isinstance(given, os.PathLike)
    return "\n" not in given and (Path(given).suffix.lower() in _LANGUAGE_OF or not re.search(r"[(){};*,]", given))


def load_source(given: str | os.PathLike[str] | Source) -> Source:
    if isinstance(given, Source):
        return given
    if is_path(given):
        path = Path(given).expanduser()
        text = read_text(path)
        language = _LANGUAGE_OF.get(path.suffix.lower()) or _language_of(text)
        return Source(text, language, os.fspath(given), path.resolve().parent)
    if not isinstance(given, str):
        raise InputError(f"A kernel is made from a path or from source text, not from a {type(given).__name__}.")
    if len(given) > MOST_BYTES:
        raise _too_long("The source")
    text = _plain(given)
    return Source(text, _language_of(text), "<source>", Path.cwd())


def read_text(path: Path) -> str:
    """As editors save it: UTF-8 or UTF-16, or an older encoding, which can only matter in comments and strings."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"The kernel file {path} cannot be read: {error.strerror}. Check the path.") from None
    if len(content) > MOST_BYTES:
        raise _too_long(str(path))
    text = content.decode(detect_encoding(content) or "utf-8", "replace").removeprefix("\ufeff").rstrip("\0\x1a")
    if "\0" in text:
        raise InputError(f"{path} is not text. Give CUDA C, OpenCL C or PTX, saved as UTF-8.")
    return _plain(text)


def with_own_name(source: Source, text: str) -> str:
    """`text`, marked so that a compiler's messages give the user's file and line."""
    return f'#line 1 "{name_in_messages(source)}"\n{text}\n'


def name_in_messages(source: Source) -> str:
    return re.sub(r'["\n]', "_", source.name.replace("\\", "/"))


def _plain(text: str) -> str:
    return text.translate(_PASTED).replace("\r\n", "\n").replace("\r", "\n")


def _language_of(text: str) -> Language:
    code = _COMMENT.sub(" ", text)
    if re.search(r"^\s*\.version\s", code, re.MULTILINE):
        return "ptx"
    is_opencl = re.search(r"\b__kernel\b|\bkernel\s+(void|__attribute__)\b", code) and "__global__" not in code
    return "opencl" if is_opencl else "cuda"


def _too_long(name: str) -> InputError:
    return InputError(f"{name} is longer than {MOST_BYTES >> 20} MiB, the limit for a kernel. Split it.")
