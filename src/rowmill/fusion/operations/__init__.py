"""The torch operations that can be fused. These files enter their rules in the catalogue."""

from rowmill.fusion.operations import (  # noqa: F401  (they register their operations)
    attention,
    elementwise,
    losses,
    neighbours,
    normalisation,
    products,
    recurrent,
    reductions,
    selection,
    views,
)
from rowmill.fusion.operations.catalogue import CATALOGUE

__all__ = ["CATALOGUE"]
