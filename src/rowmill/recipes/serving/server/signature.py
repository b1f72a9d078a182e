"""A model's inputs and outputs as typed tensors, which is how the protocols describe them."""

from collections.abc import Sequence
from typing import NamedTuple

from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.tasks.records.encoder import Record
from rowmill.recipes.tasks.records.scorer import Answer

_PLACEHOLDERS = {
    "numeric": 0.5,
    "categorical": "example",
    "bag": ["example"],
    "weighted bag": ["7:0.5"],
    "text": "some words",
}


class TensorSpec(NamedTuple):
    """`kind` is the Python type of the elements. A record has one of them, or a list."""

    kind: type
    is_list: bool

    @classmethod
    def of(cls, value: object) -> "TensorSpec":
        if isinstance(value, list):
            return cls(type(value[0]) if value else str, True)
        return cls(type(value), False)

    @property
    def shape(self) -> list[int]:
        return [-1, -1] if self.is_list else [-1]


def placeholder_record(schema: Schema) -> Record:
    """Make up a value for each input. None is taken from the data, so the record may be shown."""
    # A column that is read both as a number and as an id must get the number, which comes first.
    kinds: dict[str, str] = {}
    for column in (feature.column for feature in schema.features):
        kinds.setdefault(column.name, "weighted bag" if column.is_weighted else column.kind)
    return {name: _PLACEHOLDERS[kinds.get(name, "categorical")] for name in schema.inputs}


def specs_of(record: Record) -> dict[str, TensorSpec]:
    """Describe the tensors that hold records, or answers, like this one."""
    return {name: TensorSpec.of(value) for name, value in record.items()}


def columns_of(answers: Sequence[Answer], like: Answer) -> dict[str, list[object]]:
    """Gather the answers' values under each name that `like` has."""
    return {name: [answer[name] for answer in answers] for name in like}
