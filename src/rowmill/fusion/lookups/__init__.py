"""Joining a model's separate embedding lookups into few, with the cutting of their id columns."""

from rowmill.fusion.lookups.joining import join_lookups

__all__ = ["join_lookups"]
