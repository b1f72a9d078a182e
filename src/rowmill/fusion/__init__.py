"""`rm.fuse`: compiling a model that treats each sample alone.

A call is recorded once (`recording`), turned into a graph of one sample's values (`lowering`,
`operations`), differentiated (`gradient`) and laid out as instructions for `kernels.dense`
(`schedule`, `program`). Later calls check that nothing has changed (`guard`) and run it (`trace`).
"""

from rowmill.fusion.forward import fuse

__all__ = ["fuse"]
