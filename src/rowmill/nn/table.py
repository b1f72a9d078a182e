"""The description of one table in `Tables`."""

import operator
from collections.abc import Sequence
from typing import Any

from rowmill.nn.base import as_matrix
from rowmill.ops.layout import POOLINGS


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


class Table:
    """A table of `rows` vectors of `dim` numbers.

    - `pooling`: how a bag's rows are combined, "sum", "mean" or "max". An empty bag gives zeros.
    - `features`: the names of the features that share the table. By default, its own name.
    - `padding_idx`: an id that bags skip. A negative one counts from the end.
    - `freeze`: whether training leaves the table alone.
    - `weight`: initial values, which are copied. By default they are drawn from N(0, 1).
    """

    def __init__(
        self,
        rows: int,
        dim: int,
        *,
        pooling: str = "sum",
        features: Sequence[str] | None = None,
        padding_idx: int | None = None,
        freeze: bool = False,
        weight: Any = None,
    ) -> None:
        self.rows, self.dim = _integer("rows", rows), _integer("dim", dim)
        if self.rows < 1 or self.dim < 1:
            raise ValueError(f"rows and dim must be at least 1, not {rows} and {dim}")
        if pooling not in POOLINGS:
            raise ValueError(f"pooling must be 'sum', 'mean' or 'max', not {pooling!r}")
        if features is not None:
            features = (features,) if isinstance(features, str) else tuple(features)
            if not features or not all(isinstance(name, str) for name in features):
                raise ValueError(f"features must be one or more names, not {features!r}")
        if padding_idx is not None:
            if not -rows <= _integer("padding_idx", padding_idx) < rows:
                raise ValueError(f"padding_idx {padding_idx} is outside a table of {rows} rows")
            padding_idx = int(padding_idx % rows)
        if weight is not None and (weight := as_matrix(weight, "weight")).shape != (rows, dim):
            raise ValueError(f"weight must have shape {[rows, dim]}, not {list(weight.shape)}")
        self.pooling, self.features, self.padding_idx = pooling, features, padding_idx
        self.freeze, self.weight = bool(freeze), weight

    def __repr__(self) -> str:
        options = {"features": self.features, "padding_idx": self.padding_idx}
        given = [f", {name}={value!r}" for name, value in options.items() if value is not None]
        frozen = ", freeze=True" if self.freeze else ""
        return f"Table({self.rows}, {self.dim}, pooling={self.pooling!r}{''.join(given)}{frozen})"
