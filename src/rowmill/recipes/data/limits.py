"""How much is read at once, and what is refused because it is likelier a mistake than data."""

CHUNK_BYTES = 8 << 20

MAX_COLUMNS = 5_000
MAX_CLASSES = 10_000
MAX_SEGMENTS = 1_000  # of `evaluate --by`
MAX_LINE_BYTES = 4 << 20
MAX_VALUE_BYTES = 4 << 20

# Counts of rare values that a model folder keeps for later updates, at 16 bytes each in memory.
MAX_WAITING = 4_000_000
# The latest rows that a model folder can recognise one by one, at 8 bytes each.
MAX_FINGERPRINTS = 1_000_000

# What `rowmill serve` takes in one request, unless it is told otherwise.
MAX_REQUEST_BYTES = 1 << 20
MAX_REQUEST_ROWS = 1_000
MAX_REQUEST_RESULTS = 100_000  # recommended items, which no option raises
