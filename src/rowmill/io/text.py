"""Bytes to text, for data files and vector files alike."""

import charset_normalizer

SAMPLE_BYTES = 1 << 16

# Left to choose among all code pages, the library takes Western text for other languages.
USUAL = ("ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252")
MARKED = ("utf_16", "utf_32")  # under these names the library needs a byte-order mark
# A table has far more punctuation than the prose for which the default, 0.2, is meant.
_MOST_CHAOS = 1.5


def encoding_of(data: bytes, among: tuple[str, ...] = USUAL) -> str | None:
    """The codec of the text that starts with `data`, or None if it is not `among` these."""
    if len(data) >= SAMPLE_BYTES:
        # The sample must end with a whole character, in any of these encodings.
        ends = (n for n in range(SAMPLE_BYTES, 0, -4) if data[n - 1] < 0x80 and data[n - 2] < 0xD8)
        data = data[: next(ends, SAMPLE_BYTES)]
    match = charset_normalizer.from_bytes(
        data, cp_isolation=list(among), threshold=_MOST_CHAOS, preemptive_behaviour=False
    ).best()
    return None if match is None else match.encoding
