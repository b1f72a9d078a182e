"""Text in time that follows its length: the limit, Unicode's normal forms, and bytes."""

import itertools
import re
import unicodedata
from typing import Literal

import regex

from rowmill.recipes.data.limits import MAX_VALUE_BYTES

TOO_LONG = f"a value is longer than the limit of {MAX_VALUE_BYTES >> 20} MiB"

# The two half-width sound marks are letters that decompose into combining marks.
_MANY_MARKS = regex.compile(r"[\p{M}\uff9e\uff9f]{32,}")
_SURROGATE = re.compile("[\ud800-\udfff]")


def checked(text: str) -> str:
    """Return the text with U+FFFD for any half of a surrogate pair. A very long one is refused."""
    if len(text) > MAX_VALUE_BYTES:
        raise ValueError(TOO_LONG)
    if text.isascii():
        return text
    text = _SURROGATE.sub("\ufffd", text)
    if len(text.encode()) > MAX_VALUE_BYTES:
        raise ValueError(TOO_LONG)
    return text


def normalized(form: Literal["NFC", "NFKC"], text: str) -> str:
    """Return what `unicodedata.normalize` does, which takes quadratic time to order many marks."""

    def in_order(marks: regex.Match[str]) -> str:
        parts = (unicodedata.normalize("NFD" if form == "NFC" else "NFKD", m) for m in marks[0])
        runs = itertools.groupby("".join(parts), lambda mark: unicodedata.combining(mark) > 0)
        return "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)

    if text.isascii():
        return text
    return unicodedata.normalize(form, _MANY_MARKS.sub(in_order, text) if len(text) > 64 else text)


def decoded(data: bytes) -> str:
    """Return the text of bytes that are UTF-8, and any others in hexadecimal.

    Zero bytes may pad a text or join its parts. Elsewhere they show a packed number, which
    trimming would confuse with other numbers.
    """
    if len(data) > MAX_VALUE_BYTES:
        raise ValueError(TOO_LONG)
    try:
        text = data.decode()
    except UnicodeDecodeError:
        return data.hex()
    if "\0" not in text:
        return text
    text = text.rstrip("\0")
    is_text = text.replace("\0", "").isprintable() and text == text.strip(" \0")
    return text if text and is_text else data.hex()
