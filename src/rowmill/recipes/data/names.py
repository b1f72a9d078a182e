"""Column names as people vary them, and values as messages quote them."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence

# RecBole's headers give each column a type, as in `user_id:token`.
TYPE_SUFFIX = re.compile(r":(token_seq|token|float_seq|float)$")


LONGEST_NAME = 200  # A longer one is not normalised, remembered or searched for a slip.


def key(name: str) -> str:
    """Return what the spellings of one column share, as `User ID` and `user_id` do."""
    return _short_key(name) if len(name) <= LONGEST_NAME else _folded(name)


@functools.lru_cache(maxsize=1 << 14)
def _short_key(name: str) -> str:
    return _folded(unicodedata.normalize("NFKC", name))


def _folded(name: str) -> str:
    folded = name.casefold().replace("\ufeff", "")
    return re.sub(r"[\s_-]+", "_", TYPE_SUFFIX.sub("", folded.strip()))


def find(name: str, names: Sequence[str], origin: str) -> str:
    """Return the spelling that `names`, the columns of `origin`, have for `name`."""
    spellings = {key(other): other for other in names if other}
    if key(name) in spellings:
        return spellings[key(name)]
    short = [other for other in spellings if len(other) <= LONGEST_NAME]
    close = difflib.get_close_matches(key(name), short, n=1, cutoff=0.75)
    hint = f" (is it {shown(spellings[close[0]])}?)" if close else ""
    raise ValueError(
        f"{origin}: no column {shown(name)}{hint}; the columns are {listed(spellings.values())}"
    )


def shown(value: str) -> str:
    """Quote text from the data: short, and with nothing in it that a terminal would obey."""
    return repr(value if len(value) <= 60 else value[:57] + "...")


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey and a picture cannot show."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def listed(values: Iterable[str], most: int = 12) -> str:
    values = list(dict.fromkeys(values))
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(shown, values[:most])) + more
