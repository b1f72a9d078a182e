"""Dates and times in their usual spellings, as one spelling: ISO 8601 in UTC."""

import re
from datetime import datetime, timedelta

import polars as pl

MIDNIGHT = " 00:00:00"  # which is left out, so that a date and its first instant are one value

DAY = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$"
MAY_BE_DATE = (
    r"^(?:[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]|[0-9]{1,2}[- ][A-Za-z]{3}|[A-Za-z]{3,9}\.? [0-9])"
)
MAY_BE_TIME = r"^[0-9]{1,2}:[0-9]{2}"
EITHER_ORDER = r"^([0-9]{1,2})[-/]([0-9]{1,2})[-/](?:[0-9]{4}|[0-9]{2})(?:[T ,]|$)"

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_TIME = (
    r"(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?"
    r"(?: ?(?P<half>[AP]M|[ap]m))?"
)
_ZONE = r"(?: ?(?:Z|UTC|GMT|(?P<sign>[-+])(?P<hours>\d\d)(?::?(?P<minutes>\d\d))?))?"
_INSTANTS = [
    re.compile(rf"{date}(?:(?:T|,? ){_TIME}{_ZONE})?", re.ASCII)
    for date in (
        r"(?P<year>\d{4})([-/.])(?P<month>\d{1,2})\2(?P<day>\d{1,2})",
        r"(?P<day>\d{1,2})\.(?P<month>\d{1,2})\.(?P<year>\d{4})",
        r"(?P<first>\d{1,2})([-/])(?P<then>\d{1,2})\2(?P<year>\d{4}|\d\d)",
        r"(?P<day>\d{1,2})[- ](?P<month>[A-Za-z]{3,9})[.,]?[- ](?P<year>\d{4}|\d\d)",
        r"(?P<month>[A-Za-z]{3,9})\.? (?P<day>\d{1,2}),? (?P<year>\d{4})",
    )
]


def instant(text: str, day_first: bool | None) -> str | None:
    """Return the one spelling of a date, or None. 01/02/2024 needs `day_first` to say which."""
    if not (match := next(filter(None, (form.fullmatch(text) for form in _INSTANTS)), None)):
        return None
    parts, year = match.groupdict(), int(match["year"])
    if "first" in parts:
        first, then = int(parts["first"]), int(parts["then"])
        if max(first, then) > 12 and year >= 100:
            day_first = first > 12
        if day_first is None:
            return None
        day, month = (first, then) if day_first else (then, first)
    else:
        day, month = int(parts["day"]), _month(parts["month"])
    if len(match["year"]) == 2:
        year += 2000 if year < 69 else 1900
    offset = timedelta(hours=int(parts["hours"] or 0), minutes=int(parts["minutes"] or 0))
    try:
        moment = datetime(year, month, day, *_clock(match))
        moment += offset if parts["sign"] == "-" else -offset
    except (ValueError, OverflowError):
        return None
    return f"{moment}{_fraction(match)}".removesuffix(MIDNIGHT)


def time_of_day(text: str) -> str | None:
    match = re.fullmatch(_TIME, text, re.ASCII)
    return match and "{:02}:{:02}:{:02}".format(*_clock(match)) + _fraction(match)


def _month(text: str) -> int:
    """Return 0 for a word that is no month."""
    names = (number for number, name in enumerate(_MONTHS, 1) if name.startswith(text.lower()))
    return int(text) if text.isdecimal() else next(names, 0)


def _clock(match: re.Match[str]) -> tuple[int, int, int]:
    hour, minute, second = (int(match[part] or 0) for part in ("hour", "minute", "second"))
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].lower() == "pm")
    return hour, minute, second


def _fraction(match: re.Match[str]) -> str:
    return f".{match['fraction'] or ''}".rstrip("0").rstrip(".")


def day_order(spellings: pl.Series) -> bool | None:
    """Return whether dates such as 01/02/2024 start with the day, if the others show it."""
    if not (are_dates := spellings.str.contains(EITHER_ORDER)).any():
        return None
    dated = spellings.filter(are_dates)
    first, then = ((dated.str.extract(EITHER_ORDER, n).cast(pl.Int8) > 12).any() for n in (1, 2))
    return None if first == then else first
