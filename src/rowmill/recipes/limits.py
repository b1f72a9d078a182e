"""How much is read at once, and what is refused because it is likelier a mistake than data."""

CHUNK_BYTES = 8 << 20

MAX_COLUMNS = 5_000
MAX_CLASSES = 10_000
MAX_LINE_BYTES = 4 << 20
