"""The identity of a value, whatever its spelling.

`identity` and `likeness` define it for one value, in plain Python. `identities` and `likenesses`
give the same for a column, and leave only the unusual spellings to Python.

Spellings with one identity are always one value: `100000`, `1e+05` and `100000.0`. Those with only
a likeness in common, as `007` and `7` have, stay apart where training saw both. Otherwise one
stands in for the other.
"""

import re
from collections.abc import Callable
from decimal import Decimal

import polars as pl

from rowmill.recipes.data.features import dates

# How pandas, R, Spark and databases write a null.
NULLS = ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NaT", "None", "NULL", "null", "\\N")
_TRUTHS = ("True", "TRUE", "False", "FALSE")

# These patterns serve both Python and Polars. Each rewrite keeps its pattern's groups.
_WHOLE = r"^(-?[0-9]+)\.0*$"
_ISO = (
    r"^([0-9]{4}-[0-9]{2}-[0-9]{2})[T ]([0-9]{2}:[0-9]{2}:[0-9]{2})"
    r"(?:(\.[0-9]*[1-9])0*|\.0+)?(?:Z|\+00:00)?$"
)
_PADDED = r"^\+?0*([0-9]+)$"
# A hexadecimal id such as 1e5 has neither a point nor a signed exponent.
_SCIENTIFIC = r"^-?[0-9](?:(?:\.[0-9]*)?[eE][-+]|\.[0-9]+[eE])[0-9]{1,2}$"
_NUMBER = r"^[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+|[1-9][eE][0-9]{1,2})$"
_GROUPED = r"^-?[1-9][0-9]{0,2}(?:,[0-9]{3})+$"
_DECIMAL_COMMA = r"^-?[0-9]+,[0-9]+$"
_FORMULA = r'^="([^"]*)"$'  # which makes a spreadsheet keep an id's zeros and digits
_GUARDED = r"^'[-=+@]"  # as results write the text that a spreadsheet would run
# As a spreadsheet, R or a float shows a number of twelve digits or more.
LONG_NUMBER = r"^-?[1-9][.,]([0-9]{2,})[eE]\+?(1[1-9]|[2-9][0-9])$"

_ODD_IDENTITY = f"{_FORMULA}|{_SCIENTIFIC}|{dates.MAY_BE_DATE}|^(?:{'|'.join(_TRUTHS)})$"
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
_may_change = re.compile(_MAY_CHANGE).match
_FEW = 64  # values, which Python gets through sooner than Polars is called


def identity(text: str, day_first: bool | None = None) -> str:
    """The one spelling of the value `text`. `day_first` says how to read 01/02/2024."""
    if formula := re.match(_FORMULA, text):
        text = formula[1].strip()
    if whole := re.match(_WHOLE, text):
        return whole[1]
    if iso := re.match(_ISO, text):
        return iso.expand(r"\1 \2\3").removesuffix(dates.MIDNIGHT)
    if re.match(_SCIENTIFIC, text):
        return _plain(text)
    return text.lower() if text in _TRUTHS else dates.instant(text, day_first) or text


def likeness(token: str) -> str:
    """What an identity has in common with those that a program may have turned it into."""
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


def has_lost_digits(spelling: str) -> bool:
    """Whether this is a long number that was rounded to be shown, as 1.23457E+18 is."""
    return bool((long := re.match(LONG_NUMBER, spelling)) and len(long[1]) < int(long[2]))


def _plain(number: str) -> str:
    text = f"{Decimal(number):f}"
    text = text.rstrip("0").rstrip(".") if "." in text else text
    return "0" if text == "-0" else text


def may_change(spellings: pl.Series) -> pl.Series:
    """False for each spelling that is surely its own identity and likeness."""
    return spellings.str.contains(_MAY_CHANGE)


def may_change_text(spelling: str) -> bool:
    return _may_change(spelling) is not None


def identities(spellings: pl.Series, day_first: bool | None = None) -> pl.Series:
    def rewrite(odd: pl.Series) -> pl.Series:
        iso = odd.str.contains(_ISO)
        quick = odd.str.replace(_ISO, "${1} ${2}${3}").str.strip_suffix(dates.MIDNIGHT)
        quick = quick.zip_with(iso, odd.str.replace(_WHOLE, "${1}"))
        rest = odd.str.contains(_ODD_IDENTITY) & ~iso
        return _where(quick, rest, _each(lambda text: identity(text, day_first)), odd)

    if len(spellings) <= _FEW:
        return pl.Series(
            [identity(text, day_first) for text in spellings.to_list()], dtype=pl.String
        )
    return _where(spellings, spellings.str.contains(f"{_WHOLE}|{_ODD_IDENTITY}"), rewrite)


def likenesses(tokens: pl.Series) -> pl.Series:
    def rewrite(odd: pl.Series) -> pl.Series:
        return _where(odd.str.replace(_PADDED, "${1}"), ~odd.str.contains(_ZEROS), _each(likeness))

    if len(tokens) <= _FEW:
        return pl.Series([likeness(token) for token in tokens.to_list()], dtype=pl.String)
    return _where(tokens, tokens.str.contains(f"{_ZEROS}|{_ODD_LIKENESS}"), rewrite)


def _where(
    values: pl.Series,
    chosen: pl.Series,
    change: Callable[[pl.Series], pl.Series],
    originals: pl.Series | None = None,
) -> pl.Series:
    """`values`, with the chosen ones replaced by what `change` makes of their originals."""
    if not chosen.any():
        return values
    changed = change((values if originals is None else originals).filter(chosen))
    return changed if chosen.all() else values.clone().scatter(chosen.arg_true(), changed)


def _each(function: Callable[[str], str]) -> Callable[[pl.Series], pl.Series]:
    def apply(values: pl.Series) -> pl.Series:
        distinct = values.unique()
        results = pl.Series(list(map(function, distinct)), dtype=pl.String)
        return values.replace_strict(distinct, results, return_dtype=pl.String)

    return apply
