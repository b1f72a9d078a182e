"""Cells to numbers and table rows: column kinds, the identity of values, and vocabularies."""

import functools

from rowmill.recipes import renamed

__getattr__ = functools.partial(renamed.find, "features")
