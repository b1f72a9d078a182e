"""Bytes to text, for data files and vector files alike."""

import math

import charset_normalizer

MARKED = ("utf_16", "utf_32")  # under these names the library needs a byte-order mark
UNICODE = ("utf_8", *MARKED, "utf_16_le", "utf_16_be")
WESTERN = ("utf_8", "cp1252")
# A longer sample would let one damaged byte turn a whole file from UTF-8.
_SAMPLE_BYTES = 16


def encoding_of(data: bytes, among: tuple[str, ...]) -> str | None:
    """The codec of the text that starts with `data`, or None if it is not `among` these.

    Left to choose among all code pages, the library takes Western text for other languages.
    """
    # The sample must end with a whole character, in any of these encodings.
    ends = range(_SAMPLE_BYTES, len(data), 4)
    end = next((n for n in ends if data[n - 1] < 0x80 and data[n - 2] < 0xD8), None)
    # A table is no prose, so the text may be as messy as it likes.
    matches = charset_normalizer.from_bytes(
        data[:end], cp_isolation=list(among), threshold=math.inf, preemptive_behaviour=False
    )
    # The likeliest comes first. Nearly all bytes fit Windows-1252, so it proves least.
    return min((match.encoding for match in matches), key="cp1252".__eq__, default=None)
