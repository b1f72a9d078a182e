"""The torch operations that can be fused. Each is one entry in one of these files."""

from rowmill.fusion.operations import elementwise, layers, views  # noqa: F401  (they register)
from rowmill.fusion.operations.catalogue import CATALOGUE

__all__ = ["CATALOGUE"]
