"""Cells to numbers and table rows: column kinds, the identity of values, and vocabularies."""
