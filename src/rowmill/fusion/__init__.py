"""`rm.fuse`: compiling a model's work on its samples, forward and backward.

TorchDynamo turns the model's Python into functions of tensors (`traced_model`, `traced_graph`),
unless that Python is known to be fixed (`frozen`). Such a function is recorded once (`recording`),
and cut into stretches and calls for torch (`ordering`, `partition`, `planning`). A stretch is a
graph of one sample's values (`lowering`, `operations`), which is differentiated (`gradient`) and
laid out as instructions for `kernels.dense` (`schedule`, `program`). Later calls repeat the steps
(`trace`), for inference in one native call (`prepared`).
"""

from rowmill.fusion.explanation import explain
from rowmill.fusion.forward import fuse

__all__ = ["explain", "fuse"]
