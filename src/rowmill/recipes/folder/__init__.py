"""A model on disk: what describes it, and how a new version takes the place of the old."""

import functools

from rowmill.recipes import renamed

__getattr__ = functools.partial(renamed.find, "folder")
