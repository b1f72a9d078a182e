"""Text as a number, with a decimal point or a decimal comma."""

import math
import re

import polars as pl

from rowmill.recipes.data.names import shown
from rowmill.recipes.data.values.series import map_distinct, patched

MISSING = (
    *("", "?", "-", "--", ".", "na", "n/a", "n.a.", "nan", "-nan", "+nan", "null", "none", "nil"),
    *("<na>", "\\n", "missing", "unknown", "\u2013", "\u2014"),
    *("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
)
SPACES = "\xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))

# Full-width characters, the minus sign, the curly apostrophe and all spaces have ASCII forms.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: 45, 0x2019: 39}
_TO_ASCII |= dict.fromkeys(map(ord, SPACES), ord(" "))
# A spreadsheet exports amounts and shares as it shows them.
CURRENCY = "[$€£¥₹₩₽]"
_WITH_SIGN = re.compile(rf"(?s)([-+]?){CURRENCY} ?(.*)|(.*[0-9.,]) ?(?:{CURRENCY}|%)")
_UNUSUAL = f"^[-+0-9.,' eE]*(?:[%\uff01-\uff5e\u2212\u2019{SPACES}]|{CURRENCY})"

# A whole number as each decimal mark's users group it, then the mark and the decimals.
_GROUP_MARKS = {".": ", '", ",": ". '"}
_FORMS = {
    mark: re.compile(
        rf"[+-]?(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{groups}][0-9]{{2,3}})*[{groups}][0-9]{{3}})"
        rf"(?:[{mark}][0-9]*)?(?:[eE][+-]?[0-9]+)?|[+-]?(?i:inf|infinity)"
    )
    for mark, groups in _GROUP_MARKS.items()
}
_FOR_FLOAT = {mark: str.maketrans(mark, ".", groups) for mark, groups in _GROUP_MARKS.items()}


def number_with(text: str, mark: str) -> float | None:
    """Return the number that the text is with this decimal mark, or None."""
    if not text.isascii():
        text = text.translate(_TO_ASCII)
    percent = "e-2" if text.endswith("%") else ""
    if amount := _WITH_SIGN.fullmatch(text):
        text = "".join(amount.groups(""))
        if mark == "," and amount[2] and text[-4:-3] == ",":  # $1,250 has no three decimals.
            return None
    if not _FORMS[mark].fullmatch(text):
        return None
    try:
        return float(text.translate(_FOR_FLOAT[mark]) + percent)
    except ValueError:  # It is a sign or a mark without digits.
        return None


def number_in(text: str, decimal: str | None = None, *, doubts_points: bool = False) -> float:
    """Return the number in a text that stands alone, or NaN if it says that there is none.

    Args:
        text: The text, trimmed.
        decimal: The mark that decides where both can read the text, as with `1,250`.
        doubts_points: Refuse `1.250` too, if there is no `decimal`.
    """
    if text.lower() in MISSING:
        return math.nan
    point, comma = number_with(text, "."), number_with(text, ",")
    if point is None:
        if comma is None:
            raise ValueError(f"{shown(text)} is not a number")
        return comma
    if comma is None or comma == point:
        return point
    if decimal is None and (doubts_points or "," in text):
        raise ValueError(
            f"the {'comma' if ',' in text else 'point'} in {shown(text)} may mark decimals or "
            "thousands; pass it as a number"
        )
    return comma if decimal == "," else point


def numbers_with(cells: pl.Series, mark: str) -> pl.Series:
    """Return `number_with` for a column. Polars reads those of ASCII digits and marks alone."""
    usual = cells if mark == "." else cells.str.replace_many([".", ","], ["x", "."])
    numbers = usual.cast(pl.Float64, strict=False).fill_nan(None)
    if not (is_left := numbers.is_null() & (cells != "")).any():
        return numbers
    left = cells.filter(is_left)
    groups, fits = _GROUP_MARKS[mark], left.str.contains(f"^(?:{_FORMS[mark].pattern})$")
    bare = left.set(~fits, None).str.replace_many([mark, *groups], [".", *("" for _ in groups)])
    is_odd = left.str.contains(_UNUSUAL)
    odd = map_distinct(lambda text: number_with(text, mark), left.filter(is_odd), pl.Float64)
    return patched(numbers, is_left, patched(bare.cast(pl.Float64, strict=False), is_odd, odd))


def is_missing(cells: pl.Series) -> pl.Series:
    return cells.str.to_lowercase().is_in(MISSING)


def is_number(cells: pl.Series) -> pl.Series:
    """Return which cells are a number with either decimal mark."""
    return numbers_with(cells, ".").is_not_null() | numbers_with(cells, ",").is_not_null()


def evident_mark(cells: pl.Series) -> str | None:
    """Return the decimal mark that most cells demand: 12,5 does, but both can read 1,250."""
    cells = cells.filter(cells.str.contains("[.,]"))
    point, comma = (numbers_with(cells, mark).null_count() for mark in ".,")
    if point == comma:
        return None
    return "." if point < comma else ","


def widened(cells: pl.Series) -> pl.Series:
    """Return stored numbers as float64. A narrow float is what it prints: 0.7, not 0.699999988."""
    is_exact = cells.dtype == pl.Float64 or cells.dtype.is_integer()
    if cells.dtype == pl.Float32:
        is_exact = ((cells == cells.floor()) & (cells.abs() <= 1 << 24) | cells.is_nan()).all()
    return (cells if is_exact else cells.cast(pl.String)).cast(pl.Float64)
