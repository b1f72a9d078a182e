"""A model's dense layers and its task's estimates, as torch exports them to ONNX."""

import copy
import logging
import warnings
from typing import cast

import onnx
import torch
from torch import Tensor, nn

from rowmill.recipes.models.base import TableModel
from rowmill.recipes.serving.export.builder import OPSETS
from rowmill.recipes.serving.predictor import Predictor
from rowmill.recipes.tasks.supervised.label import row_label


class _Head(nn.Module):
    """Its input is the features' vectors and then the numbers' ranks, side by side."""

    def __init__(self, model: Predictor) -> None:
        super().__init__()
        self.task, module = row_label(model.description.schema), cast(TableModel, model.module)
        # The exporter must not see the tables, which it would check and might copy.
        self.network = copy.deepcopy(module, {id(module.tables): nn.Identity()})

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        width = self.network.width
        return self.task.estimates(self.network.head(inputs[:, width:], inputs[:, :width]))


@torch.no_grad()
def exported_head(model: Predictor) -> onnx.GraphProto:
    """Return a graph with one input, for any number of rows, and the estimates as its outputs."""
    head = _Head(model).eval()
    example = torch.zeros(2, head.network.width + len(model.description.schema.numbers))
    # The exporter's notes are about torch's own parts, such as a torchvision that is not there.
    level = (log := logging.getLogger("torch.onnx")).level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                head,
                (example,),
                output_names=list(head(example)),
                dynamic_shapes=[{0: torch.export.Dim("rows")}],
                opset_version=OPSETS[""],
                optimize=False,  # A runtime does that when it loads the file.
                verbose=False,
            )
    finally:
        log.setLevel(level)
    assert program is not None
    graph = program.model_proto.graph
    for node in graph.node:
        del node.metadata_props[:]  # These hold stack traces, with this machine's paths.
    return graph
