"""Training on several ranks: tables sharded, and the rest data-parallel.

`setup` converts a model. `placement` says who holds which rows, and `balancing` which tables stay
whole. In a lookup, `remote` is the side that asks and `owner` the side that answers. By the choice
of `routes`, a table goes through `fetching` its rows, or through `pooling` on the owners, who are
sent `bags`. `gradients` is the way back, and `agreement` has what must be decided from all ranks'
gradients. `rounds` keeps the ranks in step over `peers`, once they have found each other through
`joining`. Their messages travel by a `collective` of torch.distributed.
"""

from rowmill.distributed.setup import distribute

__all__ = ["distribute"]
