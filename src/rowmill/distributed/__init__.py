"""Training on several ranks: tables sharded by row, and the rest data-parallel.

`setup` converts a model, and `placement` says who holds which rows. `remote` is one module's side
of a lookup. By the choice of `routes`, a table goes through `fetching` its rows, or through
`pooling` on the owners, who are sent `bags`. `gradients` is the way back, and `rounds` keeps all
ranks in step over `peers`.
"""

from rowmill.distributed.setup import distribute

__all__ = ["distribute"]
