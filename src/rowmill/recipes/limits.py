"""What is refused at once, because it is far likelier a mistake than a data set."""

MAX_COLUMNS = 5_000
MAX_CLASSES = 10_000
MAX_LINE_BYTES = 4 << 20
