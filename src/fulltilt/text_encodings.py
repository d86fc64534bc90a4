"""Which encoding a text file was saved in."""

import codecs
import re

import chardet

# With more to choose from, such as Windows-1250, Greek or Big5, a few accents in a Western file are often misread.
_CANDIDATES = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_CANDIDATES += ["cp1251", "cp932", "cp949", "gb18030"]
_PHRASE = re.compile(rb"[A-Za-z\x80-\xff][^\x00-\x1f,;]*")
_MOST_PHRASES = 200


def detect_encoding(content: bytes) -> str:
    if content.isascii() and b"\0" not in content[:4]:
        return "utf-8"
    # A table's numbers would drown the few letters that tell encodings apart. Wide characters must stay whole.
    phrases = sorted(dict.fromkeys(_PHRASE.findall(content)), key=bytes.isascii)[:_MOST_PHRASES]
    sample = content if b"\0" in content[:4] else b"\n".join(phrases)
    return codecs.lookup(chardet.detect(sample, include_encodings=_CANDIDATES)["encoding"] or "cp1252").name
