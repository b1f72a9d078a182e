"""Training on several ranks: tables are sharded, and the rest is data-parallel.

`setup` converts a model. `placement` says which rank holds which rows, and `balancing` which tables
stay whole. In a lookup, `remote` is the side that asks and `owner` the side that answers. By the
choice of `routes`, a table goes through `fetching` its rows, or through `pooling` on the owners,
who are sent `bags`. `gradients` is the way back, and `agreement` has what must be decided from all
ranks' gradients. The ranks find each other by `joining`, and `lockstep` keeps them in step. They
talk through the `communicator`, whose messages travel by a `collective` of torch.distributed.
"""

from rowmill.distributed.setup import distribute

__all__ = ["distribute"]
