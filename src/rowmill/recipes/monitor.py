"""How long work tells of its progress. The command line draws this; Python stays quiet."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

# Warnings about the data go here: what was skipped, guessed or looks wrong.
log = logging.getLogger("rowmill.recipes")


class Monitor:
    """Ignores every event. Subclass it to show or record them."""

    def stage(self, name: str) -> None:
        """A new piece of work begins."""

    def advance(self, rows: int, done: float) -> None:
        """`rows` more rows are through, and with them the share `done` of the stage."""

    def columns(self, summary: Sequence[tuple[str, str, str]]) -> None:
        """The name, kind and description of each column, once the data has been surveyed."""

    def trying(self, chosen: Mapping[str, Any]) -> None:
        """A search begins to train with these settings."""

    def checked(self, record: Mapping[str, float]) -> None:
        """The model was scored on the validation rows."""

    def scored(self, title: str, metrics: Mapping[str, Any]) -> None:
        """A trial or a blend has these final metrics, by which the search compares it."""
