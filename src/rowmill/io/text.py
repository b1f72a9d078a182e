"""Bytes to text, for data files and vector files alike."""

import math

import charset_normalizer

SAMPLE_BYTES = 1 << 16

MARKED = ("utf_16", "utf_32")  # under these names the library needs a byte-order mark
WIDE = (*MARKED, "utf_16_le", "utf_16_be")
# How unlike prose the text of a code page may be. The library's default, 0.2, is too strict for a
# list of accented words. Unicode needs no such limit, because other bytes seldom decode as it.
_MOST_CHAOS = 1.5


def encoding_of(data: bytes, among: tuple[str, ...]) -> str | None:
    """The codec of the text that starts with `data`, or None if it is not `among` these.

    Left to choose among all code pages, the library takes Western text for other languages.
    """
    if len(data) >= SAMPLE_BYTES:
        # The sample must end with a whole character, in any of these encodings.
        ends = (n for n in range(SAMPLE_BYTES, 0, -4) if data[n - 1] < 0x80 and data[n - 2] < 0xD8)
        data = data[: next(ends, SAMPLE_BYTES)]
    chaos = _MOST_CHAOS if "cp1252" in among else math.inf
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=list(among), threshold=chaos, preemptive_behaviour=False
    )
    # Almost any bytes pass for UTF-16 without a mark, but then as Chinese with no line end.
    fitting = (m for m in matches if m.encoding not in WIDE or m.bom or {*str(m)} & {*"\r\n"})
    return next((match.encoding for match in fitting), None)
