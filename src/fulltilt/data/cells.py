"""What the text of one cell means: a gap, a number, a date, or a word to compare with others."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

_GAPS = {"?", "na", "n/a", "n.a", "nan", "-nan", "null", "<na>", "\\n", "#n/a"}
_GAPS |= {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
# Among words these may be meant: "none" is a category, and "-" is the opposite of "+".
_GAPS_AMONG_NUMBERS = {"-", "--", "---", "\u2014", ".", "..", "none", "missing", "unknown"}
TRUTHS = dict.fromkeys(("1", "true", "yes", "y"), True) | dict.fromkeys(("0", "-1", "false", "no", "n"), False)
FORMULA_STARTS = "=+@\t\r-"
_SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?(e[+-]\d+)?")
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2212", "''\"\"--")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d{{1,4}})?"
        r"|[+-]?(?i:inf|infinity)",
        re.ASCII,
    )
    for mark, other in (".,", ",.")
}
_PLAIN_NUMBER = re.compile(r"[+-]?\d{1,30}(?:[.,]\d{0,2}|[.,]\d{4,30}|\.\d{3}|,000)?(?:e[+-]?\d{1,2})?", re.ASCII)
_PROGRAM_NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[+-]\d\d)?", re.ASCII)  # the usual form, which is quick to see
_CURRENCY = "[$\u20ac\u00a3\u00a5\u20b9]"
_WITH_UNIT = re.compile(rf"([+-]?)({_CURRENCY}?) ?([+-]?[\d.,' ]*\d) ?({_CURRENCY}|%|(?:\u00b0|[^\W\d_])[\w/]{{0,7}})?")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_TIME = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]m|z|utc|gmt|[a-z]{1,2}[sde]t|[+-]\d\d:?(?:\d\d)?)?"
_DATE = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.] ?\d\d?[-/.] ?\d\d(?:\d\d)?|\d\d?\.?[- ]?{_MONTH}[- ]?\d{{2,4}}"
    rf"|{_MONTH} \d\d?,? \d{{4}})(?:[t, ]+{_TIME})?|{_TIME}"
)


def tidy(text: str) -> str:
    """The text as it is shown: without stray spaces, and with accents composed."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _plain(text: str) -> str:
    return text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)


def value_key(text: str, *, keep_case: bool = False) -> str:
    """Equal for two spellings of one label or category, such as "Yes" and "yes.", or 1 and 1.0."""
    key = (cased := tidy(_plain(text).replace("\u200b", ""))).casefold()
    if _PLAIN_NUMBER.fullmatch(key) and not re.fullmatch(r"[1-9]\d{0,2},000", key):
        digits = f"{Decimal(key.replace(',', '.')):f}"
        digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
        return "0" if digits == "-0" else digits
    key = cased if keep_case else key
    return key.rstrip(".") or key


def name_key(name: str) -> str:
    """Equal for two spellings of one column's name, such as "body_mass" and "Body Mass"."""
    return re.sub(r"[\s_.-]+", "", _plain(name).casefold())


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def is_gap(text: str) -> bool:
    return not text or text.casefold().rstrip(".") in _GAPS


def is_gap_among_numbers(text: str) -> bool:
    return is_gap(text) or text.casefold() in _GAPS_AMONG_NUMBERS


def is_date(text: str) -> bool:
    return bool(_DATE.fullmatch(text.casefold()))


def parse_number(text: str, decimal: str) -> float | None:
    """The number, which may have thousands marks and an accountant's minus. None for anything else."""
    text = _plain(text)
    if text.startswith("(") and text.endswith(")"):
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    if not _NUMBER[decimal].fullmatch(text):
        return None
    thousands = "," if decimal == "." else "."
    return float(text.replace(thousands, "").replace(" ", "").replace("'", "").replace(decimal, "."))


def split_unit(text: str) -> tuple[str, str]:
    """The digits and the unit of "12 kg", "$12" or "12%". Other text comes back whole, with no unit."""
    match = _WITH_UNIT.fullmatch(_plain(text)) if len(text) < 50 else None
    if not match or is_number(text):
        return text, ""
    sign, currency, digits, unit = match.groups("")
    return sign + digits, currency + unit


def is_number(text: str) -> bool:
    return parse_number(text, ".") is not None or parse_number(text, ",") is not None


def is_quantity(text: str) -> bool:
    if text[:1].isalpha():
        return text.lower() in ("inf", "infinity")
    return bool(_PROGRAM_NUMBER.fullmatch(text)) or is_number(split_unit(text)[0])


def as_plain_cell(text: str) -> str:
    """Keeps a spreadsheet from running the cell as a formula."""
    return f"'{text}" if text.startswith(tuple(FORMULA_STARTS)) and not _SIGNED_NUMBER.fullmatch(text) else text


def as_csv(rows: Iterable[Iterable[str]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(as_plain_cell, row) for row in rows)
    return text.getvalue()


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def listed(items: Iterable[object], most: int = 12) -> str:
    """The first few items, for a message."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
