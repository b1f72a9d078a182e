"""Which model to build for a schema, in a form that can be stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from rowmill.recipes.data.features.numeric import NumberFeature
from rowmill.recipes.data.features.pairs import PairFeature
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.features.tokens import TokenFeature
from rowmill.recipes.lazy import torch
from rowmill.recipes.settings import TrainOptions

if TYPE_CHECKING:
    from rowmill.recipes.models.base import Field, FieldModel, TableModel

TWO_TOWERS, SEQUENCE = "two-towers", "sequence"


@dataclass(frozen=True)
class Architecture:
    model: str
    dim: int
    text_dim: int
    hidden: tuple[int, ...]
    freeze_text: bool
    table_rows: tuple[int, ...] = ()  # of each table, once updates have given some room to spare
    log_sizes: tuple[int, ...] = ()  # of the arrays in which two towers keep their log
    members: tuple[Architecture, ...] = ()  # of a blend
    reads_pairs: bool = True  # whether a blend's member has vectors for the pairs of columns

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Architecture:
        own: dict[str, Any] = {n: tuple(v) if isinstance(v, list) else v for n, v in stored.items()}
        own["members"] = tuple(map(cls.from_json, stored.get("members", ())))
        return cls(**own)

    @classmethod
    def of_blend(cls, members: Sequence[Architecture]) -> Architecture:
        dim, text_dim = sum(own.dim for own in members), sum(own.text_dim for own in members)
        return cls("blend", dim, text_dim, (), members[0].freeze_text, members=tuple(members))

    @classmethod
    def choose(cls, settings: TrainOptions, outputs: int, vector_width: int | None) -> Architecture:
        model = settings.model or "deepfm"
        hidden = () if model == "linear" else tuple(settings.hidden or (128, 64))
        text_dim = vector_width or settings.dim or (128 if outputs > 128 else 64)
        # A linear model reduces each row to its outputs, so wider rows only cost time.
        dim = settings.dim or (min(2 * outputs - 1, 16) if model == "linear" else 16)
        return cls(model, dim, text_dim, hidden, settings.freeze)

    def build(self, schema: Schema) -> FieldModel:
        """A model with fresh weights, whose tables are named as their columns are."""
        from rowmill.recipes.models.blend import Blend

        fields = self._fields(schema)
        if self.members:
            # A member's own tables are dropped, so they need no rows.
            small = [[replace(f, rows=1) for f in own._fields(schema)] for own in self.members]
            members = [own._model(f, schema) for own, f in zip(self.members, small, strict=True)]
            return Blend(fields, cast("list[TableModel]", members))
        return self._model(fields, schema)

    def _fields(self, schema: Schema) -> list[Field]:
        from rowmill.recipes.models import Field

        fields = []
        for position, (name, feature) in enumerate(schema.tables):
            rows = self.table_rows[position] if self.table_rows else len(feature.counts)
            text = isinstance(feature, TokenFeature) and feature.column.kind == "text"
            if dim := self._width(feature, schema.label.outputs):
                fields.append(Field(name, rows, dim, text, text and self.freeze_text))
        return fields

    def _width(self, feature: NumberFeature | TokenFeature | PairFeature, outputs: int) -> int:
        if self.members:
            return sum(member._width(feature, outputs) for member in self.members)
        if isinstance(feature, PairFeature):
            return self.dim if self.reads_pairs else 0
        # A weighted bag may be all that a row has, and must then tell many classes apart.
        if feature.column.kind == "text" or (feature.column.is_weighted and outputs > self.dim):
            return self.text_dim
        return self.dim

    def _model(self, fields: Sequence[Field], schema: Schema) -> FieldModel:
        options = {"hidden": self.hidden, "log_sizes": self.log_sizes}
        options = {name: value for name, value in options.items() if value}
        return _model_class(self.model)(
            fields, len(schema.numbers), schema.label.outputs, **options
        )

    def build_empty(self, schema: Schema) -> FieldModel:
        """Return the model on the meta device, where its weights take no memory."""
        from rowmill.recipes.models.base import SkipRandomInit

        with torch.random.fork_rng(devices=[]), torch.device("meta"), SkipRandomInit():
            return self.build(schema)


def _model_class(name: str) -> Callable[..., FieldModel]:
    from rowmill.recipes.models import DCN, DLRM, DeepFM, Linear
    from rowmill.recipes.models.towers import SequenceTowers, TwoTowers

    classes: dict[str, Callable[..., FieldModel]] = {
        "deepfm": DeepFM,
        "dcn": DCN,
        "dlrm": DLRM,
        "linear": Linear,
        TWO_TOWERS: lambda fields, numbers, outputs, **options: TwoTowers(fields, **options),
        SEQUENCE: lambda fields, numbers, outputs, **options: SequenceTowers(fields, **options),
    }
    return classes[name]
