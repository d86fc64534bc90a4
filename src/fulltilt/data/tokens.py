"""Free text as hashed words, pairs of words and character n-grams. Stored runs depend on these very hashes."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fulltilt.data.parallel import in_parallel
from fulltilt.data.terms import Array

_GRAMS = (4, 3)
_TEXTS_AT_ONCE = 2000
_MOST_CHARACTERS = 20_000  # of one text. Its words fill the most places that a text can have long before that
_SPACE = ord(" ")
_BASE = 0x9E3779B97F4A7C15


def tokens_of(texts: Sequence[str], buckets: int, width: int) -> Array:
    """A row for each text: its distinct hashes, from 1 to `buckets` - 1, and then zeros. Words come first."""
    tokens = np.zeros((len(texts), width), np.float32)

    def fill(start: int) -> None:
        rows, hashes = _hashes(texts[start : start + _TEXTS_AT_ONCE], buckets)
        places = np.arange(len(rows)) - np.searchsorted(rows, rows)
        tokens[start + rows[places < width], places[places < width]] = hashes[places < width]

    list(in_parallel(fill, range(0, len(texts), _TEXTS_AT_ONCE)))
    return tokens


def token_counts(texts: Sequence[str], buckets: int) -> Array:
    return np.bincount(_hashes(texts, buckets)[0], minlength=len(texts))


def _hashes(texts: Sequence[str], buckets: int) -> tuple[Array, Array]:
    """The text that each comes from, in order, and the hash."""
    plain = pc.utf8_lower(pc.utf8_normalize(pa.array([text[:_MOST_CHARACTERS] for text in texts], pa.string()), "NFKC"))
    # A mark is a word, and so is each character of a script that has no spaces.
    plain = pc.replace_substring_regex(plain, r"([^\pL\pN\pM ]|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])", r" \1 ")
    spaced = [f" {' '.join(text.split())} " for text in plain.to_pylist()]
    letters = np.frombuffer("".join(spaced).encode("utf-32-le"), "<u4").astype(np.uint64)
    row_of = np.repeat(np.arange(len(spaced)), list(map(len, spaced)))

    spaces = np.flatnonzero(letters == _SPACE)
    spans = [(spaces[:-words], spaces[words:] + 1) for words in (1, 2)]
    spans += [(starts := np.arange(len(letters) - size + 1), starts + size) for size in _GRAMS]
    starts, stops = map(np.concatenate, zip(*spans, strict=True))
    is_kept = (row_of[starts] == row_of[stops - 1]) & (stops - starts > 2)
    starts, stops = starts[is_kept], stops[is_kept]

    # A polynomial in the letters, modulo 2**64, which running sums give for any span.
    powers, inverses = (np.cumprod(np.full(len(letters), base, np.uint64)) for base in (_BASE, pow(_BASE, -1, 2**64)))
    sums = np.cumsum(np.append(np.uint64(0), letters * powers))
    mixed = (sums[stops] - sums[starts]) * inverses[starts] * np.uint64(_BASE)
    keys = row_of[starts] * buckets + (mixed >> np.uint64(32)).astype(np.int64) % (buckets - 1) + 1
    keys = keys[np.sort(np.unique(keys, return_index=True)[1])]
    return np.divmod(keys[np.argsort(keys // buckets, kind="stable")], buckets)
