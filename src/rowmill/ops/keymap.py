"""Pickles from release 0.1 name `KeyedTable` by this module."""

from rowmill.ops.keys.keymap import KeyedTable

__all__ = ["KeyedTable"]
