"""The tensor that `weight.grad` is while a rowmill optimizer owns a sparse table.

To torch it is an ordinary dense gradient. Accumulating, scaling, clipping and clearing it cost only
the touched rows. Any other operation runs on a dense copy, which it keeps from then on if the
operation writes to it or returns a view.
"""

from rowmill.ops.gradient.deferred import operations  # noqa: F401  (fills `tensor.HANDLERS`)
from rowmill.ops.gradient.deferred.tensor import DeferredGradient, GradientContents, membership

__all__ = ["DeferredGradient", "GradientContents", "membership"]
