"""The description of one table in `Tables`."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from rowmill.nn.base import as_matrix
from rowmill.nn.keys import Keys, as_integer
from rowmill.ops.layout import POOLINGS


class Table:
    """This is a table of `rows` vectors of `dim` numbers.

    Args:
        rows: the number of rows.
        dim: the width of a row.
        pooling: how a bag's rows are combined, "sum", "mean" or "max". An empty bag gives zeros.
        features: the names of the features that share the table. By default, its own name.
        padding_idx: an id that bags skip. A negative one counts from the end.
        freeze: whether training leaves the table alone.
        weight: initial values, which are copied. By default they are drawn from N(0, 1).
        keys: with `rm.Keys()`, any int64 is an id, `padding_idx` included, and `rows` is how many
            of them the table has room for.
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
        weight: Tensor | np.ndarray | None = None,
        keys: Keys | None = None,
    ) -> None:
        self.rows, self.dim = as_integer("rows", rows), as_integer("dim", dim)
        if self.rows < 1 or self.dim < 1:
            raise ValueError(f"rows and dim must be at least 1, not {rows} and {dim}")
        if pooling not in POOLINGS:
            raise ValueError(f"pooling must be 'sum', 'mean' or 'max', not {pooling!r}")
        if features is not None:
            features = (features,) if isinstance(features, str) else tuple(features)
            if not features or not all(isinstance(name, str) for name in features):
                raise ValueError(f"features must be one or more names, not {features!r}")
        if not isinstance(keys, Keys | None):
            raise TypeError(f"keys must be rm.Keys(...) or None, not {keys!r}")
        if keys is not None and weight is not None:
            raise ValueError("a table with raw keys takes no weight: each key draws its own row")
        if padding_idx is not None and keys is not None:
            if not -(2**63) <= (padding_idx := as_integer("padding_idx", padding_idx)) < 2**63:
                raise ValueError(f"padding_idx {padding_idx} is not an int64")
        elif padding_idx is not None:
            if not -rows <= as_integer("padding_idx", padding_idx) < rows:
                raise ValueError(f"padding_idx {padding_idx} is outside a table of {rows} rows")
            padding_idx = int(padding_idx % rows)
        if weight is not None and (weight := as_matrix(weight, "weight")).shape != (rows, dim):
            raise ValueError(f"weight must have shape {[rows, dim]}, not {list(weight.shape)}")
        self.pooling, self.features, self.padding_idx = pooling, features, padding_idx
        self.freeze, self.weight, self.keys = bool(freeze), weight, keys

    def __repr__(self) -> str:
        options = {"features": self.features, "padding_idx": self.padding_idx, "keys": self.keys}
        given = [f", {name}={value!r}" for name, value in options.items() if value is not None]
        frozen = ", freeze=True" if self.freeze else ""
        return f"Table({self.rows}, {self.dim}, pooling={self.pooling!r}{''.join(given)}{frozen})"
