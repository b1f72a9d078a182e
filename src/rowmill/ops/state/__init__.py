"""All that belongs to a table's weight beside its stored values."""
