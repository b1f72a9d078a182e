"""The identity of a value, whatever its spelling.

Spellings with one identity are always one value: `100000`, `1e+05` and `100000.0`. Those with only
a likeness in common, as `007` and `7` have, stay apart where training saw both. Otherwise one
stands in for the other.
"""

import functools
import re
from decimal import Decimal

import polars as pl

from rowmill.recipes.data.values import dates
from rowmill.recipes.data.values.series import map_distinct, patched

# pandas, R, Spark and databases write a null so.
NULLS = ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NaT", "None", "NULL", "null", "\\N")
_TRUTHS = ("True", "TRUE", "False", "FALSE")

# These patterns serve both Python and Polars. Python's backtrack, so no two neighbouring
# repetitions may match the same characters.
_WHOLE = r"^(-?[0-9]+)\.0*$"
_ISO = (
    r"^([0-9]{4}-[0-9]{2}-[0-9]{2})[T ]([0-9]{2}:[0-9]{2}:[0-9]{2})"
    r"(?:(\.[0-9]*[1-9])0*|\.0+)?(?:Z|\+00:00)?$"
)
_PADDED = r"^\+?0*([1-9][0-9]*|0)$"
_CLOCK = r"^([0-9]{2}:[0-9]{2}:[0-9]{2})(?:(\.[0-9]*[1-9])0+|\.0+)$"
# A hexadecimal id such as 1e5 has neither a point nor a signed exponent.
_SCIENTIFIC = r"^-?[0-9](?:(?:\.[0-9]*)?[eE][-+]|\.[0-9]+[eE])[0-9]{1,2}$"
_NUMBER = r"^[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+|[1-9][eE][0-9]{1,2})$"
_GROUPED = r"^-?[1-9][0-9]{0,2}(?:,[0-9]{3})+$"
_DECIMAL_COMMA = r"^-?[0-9]+,[0-9]+$"
_FORMULA = r'^="([^"]*)"$'  # which makes a spreadsheet keep an id's zeros and digits
_GUARDED = r"^'[-=+@]"  # as results write the text that a spreadsheet would run
# A spreadsheet, R or a float shows a number of twelve digits or more so.
LONG_NUMBER = r"^-?[1-9][.,]([0-9]{2,})[eE]\+?(1[1-9]|[2-9][0-9])$"

_ODD_IDENTITY = f"{_FORMULA}|{_SCIENTIFIC}|{_CLOCK}|{dates.MAY_BE_DATE}|^(?:{'|'.join(_TRUTHS)})$"
_ODD_LIKENESS = "|".join(
    [
        r"^(?:-0[0-9]*|[-+]?[0-9]*\.[0-9]*0|(?:\+|-?0[0-9])[0-9]*\.[0-9]+|[-+]?\.[0-9]+)$",
        r"^(?:[-+]?[1-9][eE][0-9]{1,2}|\+[0-9]+\.|-?[0-9]+(?:,[0-9]+)+)$",
        f"^(?:true|false|Yes|YES|No|NO|{'|'.join(re.escape(null) for null in NULLS)})$",
        _GUARDED,
        dates.DAY,
        dates.MAY_BE_TIME,
    ]
).replace(r"\#", "#")
_ZEROS = r"^[+0][0-9]+$"
_MAY_CHANGE = f"{_WHOLE}|{_ODD_IDENTITY}|{_ZEROS}|{_ODD_LIKENESS}|{LONG_NUMBER}"
_MAY_BE_UNCLEAN = r"^[\x00-\x20]|^[\x00-\x7f]*(?:[\x00-\x20]$|[^\x00-\x7f])"
_MAY_BE_ODD = f"{_MAY_CHANGE}|{_MAY_BE_UNCLEAN}"
_may_change, _may_be_odd = re.compile(_MAY_CHANGE).match, re.compile(_MAY_BE_ODD).match
_FEW = 64  # values, which Python gets through sooner than Polars is called


def identity(text: str, day_first: bool | None = None) -> str:
    """Return the one spelling of the value `text`. `day_first` says how to read 01/02/2024."""
    if formula := re.match(_FORMULA, text):
        text = formula[1].strip()
    if whole := re.match(_WHOLE, text):
        return whole[1]
    if iso := re.match(_ISO, text):
        return iso.expand(r"\1 \2\3").removesuffix(dates.MIDNIGHT)
    if clock := re.match(_CLOCK, text):
        return clock.expand(r"\1\2")
    if re.match(_SCIENTIFIC, text):
        return _plain(text)
    return text.lower() if text in _TRUTHS else dates.instant(text, day_first) or text


def likeness(token: str) -> str:
    """Return what an identity has in common with those that a program may have turned it into."""
    if padded := re.match(_PADDED, token):
        return padded[1]
    if re.match(_NUMBER, token):
        return _plain(token)
    if re.match(_GROUPED, token):
        return token.replace(",", "")
    if re.match(_DECIMAL_COMMA, token):
        return _plain(token.replace(",", "."))
    if re.match(dates.DAY, token):
        return token.replace("-", "").lstrip("0")
    if token in ("Yes", "YES", "No", "NO"):
        return token.lower()
    if re.match(_GUARDED, token):
        return token[1:]
    if token in NULLS:
        return ""
    return {"true": "1", "false": "0"}.get(token) or dates.time_of_day(token) or token


def class_name(label: str) -> str:
    """Return one name for `1`, `+1`, `1.0` and `1e+00`; `yes` and `Yes`; `>50K` and `>50K.`.

    Users see it in predictions, so a date keeps its form here. Its `identity` finds other forms.
    """
    if re.fullmatch(r"[+-]?[0-9](?:\.[0-9]+)?[eE]\+0[0-9]", label):  # as `numpy.savetxt` writes
        label = f"{Decimal(label):f}"
    if whole := re.fullmatch(r"\+?(-?[0-9]+)(?:[.,]0*)?", label):
        return whole[1]
    if re.search(r"\w\.$", label):
        label = label[:-1]
    return label.lower() if label.lower() in ("true", "false", "yes", "no") else label


def has_lost_digits(spelling: str) -> bool:
    """Return whether this is a long number that was rounded for display, as 1.23457E+18 is."""
    return bool((long := re.match(LONG_NUMBER, spelling)) and len(long[1]) < int(long[2]))


def _plain(number: str) -> str:
    text = f"{Decimal(number):f}"
    text = text.rstrip("0").rstrip(".") if "." in text else text
    return "0" if text == "-0" else text


def may_change(spellings: pl.Series) -> pl.Series:
    """Return False for each spelling that is surely clean, and its own identity and likeness."""
    if are_few_and_ascii(spellings):
        return map_distinct(lambda text: bool(_may_be_odd(text)), spellings, pl.Boolean)
    return spellings.str.contains(_MAY_BE_ODD)


def are_few_and_ascii(texts: pl.Series) -> bool:
    """Return whether Python gets through these sooner than Polars, and surely reads them alike."""
    return len(texts) <= _FEW and all(text and text.isascii() for text in texts.to_list())


def may_change_text(spelling: str) -> bool:
    """Return `may_change` for one spelling that is clean."""
    return _may_change(spelling) is not None


def identities(spellings: pl.Series, day_first: bool | None = None) -> pl.Series:
    """Return `identity` for a column. Polars rewrites `7.0` and the instants of ISO 8601."""
    define = functools.partial(identity, day_first=day_first)
    if len(spellings) <= _FEW:
        return map_distinct(define, spellings)
    odd = spellings.filter(is_odd := spellings.str.contains(f"{_WHOLE}|{_ODD_IDENTITY}"))
    is_iso = odd.str.contains(_ISO)
    usual = odd.str.replace(_ISO, "${1} ${2}${3}").str.strip_suffix(dates.MIDNIGHT)
    usual = usual.zip_with(is_iso, odd.str.replace(_WHOLE, "${1}"))
    rest = odd.str.contains(_ODD_IDENTITY) & ~is_iso
    return patched(spellings, is_odd, patched(usual, rest, map_distinct(define, odd.filter(rest))))


def likenesses(tokens: pl.Series) -> pl.Series:
    """Return `likeness` for a column. Polars takes off leading zeros."""
    if len(tokens) <= _FEW:
        return map_distinct(likeness, tokens)
    odd = tokens.filter(is_odd := tokens.str.contains(f"{_ZEROS}|{_ODD_LIKENESS}"))
    usual, rest = odd.str.replace(_PADDED, "${1}"), ~odd.str.contains(_ZEROS)
    return patched(tokens, is_odd, patched(usual, rest, map_distinct(likeness, odd.filter(rest))))
