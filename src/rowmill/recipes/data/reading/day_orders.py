"""Whether dates such as 01/02/2024 start with the day, as their whole file shows it."""

import threading
from collections.abc import Mapping

from rowmill.recipes.data.reading.chunk import InputPart, Selection
from rowmill.recipes.data.reading.cleaning import cleaned
from rowmill.recipes.data.values import dates
from rowmill.recipes.data.values.rules import ValueRules


class DayOrders:
    """Reads a column again when it is first asked, as far as the first chunk that shows its order.

    Args:
        part: The file or frame.
        spellings: Its own names for the columns that may be asked for.
        rules: The model's.
    """

    def __init__(self, part: InputPart, spellings: Mapping[str, str], rules: ValueRules) -> None:
        self._part, self._spellings, self._rules = part, spellings, rules
        self._found: dict[str, bool | None] = {}
        self._lock = threading.Lock()  # Several threads encode the file's chunks.

    def of(self, name: str, marks: str | None) -> bool | None:
        """Return the order of a column, or of the items that `marks` join in it."""
        with self._lock:
            if name not in self._found and name in self._spellings:
                self._found[name] = self._read(name, marks)
            return self._found.get(name)

    def _read(self, name: str, marks: str | None) -> bool | None:
        selection = Selection([name], rules=self._rules)
        for parse in self._part.deferred({name: self._spellings[name]}, ()):
            for chunk in (cleaned(own, selection) for own in parse() if len(own)):
                values = chunk.text(name) if marks is None else chunk.items(name, marks)[0]
                if (order := dates.day_order(values)) is not None:
                    return order
        return None
