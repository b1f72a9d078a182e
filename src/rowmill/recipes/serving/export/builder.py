"""An ONNX graph under construction, one operator a call."""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

OPSETS = {"": 20, "ai.onnx.ml": 3}


class OnnxBuilder:
    """Values go by their names. Inner ones start with a prefix that no column's name has."""

    def __init__(self, columns: list[str]) -> None:
        self.graph = onnx.GraphProto(name="rowmill")
        self.prefix, self._numbers = "rowmill/", itertools.count()
        while any(name.startswith(self.prefix) for name in columns):
            self.prefix += "/"

    def _fresh(self) -> str:
        return f"{self.prefix}{next(self._numbers)}"

    def input(self, name: str, kind: int, shape: list[str]) -> str:
        if all(known.name != name for known in self.graph.input):
            self.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: str, kind: int, shape: Sequence[str | int]) -> None:
        """A column may have the name of an output, which then ends in an underscore."""
        while any(known.name == name for known in self.graph.input):
            name += "_"
        self.graph.node.append(helper.make_node("Identity", [value], [name]))
        self.graph.output.append(helper.make_tensor_value_info(name, kind, shape))

    def constant(self, value: ArrayLike) -> str:
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), self._fresh()))
        return self.graph.initializer[-1].name

    def __call__(self, operator: str, *inputs: ArrayLike, **attributes: object) -> str:
        """Add an operator, and return its result's name.

        An input that is not a name becomes a constant.
        """
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        self.graph.node.append(helper.make_node(operator, names, [self._fresh()], **attributes))  # type: ignore[arg-type]
        return self.graph.node[-1].output[0]

    def append(self, other: onnx.GraphProto, given: str) -> dict[str, onnx.ValueInfoProto]:
        """Run a graph with one input on `given`. Returns its outputs, by their own names."""
        names = [output.name for output in other.output]
        other = onnx.compose.add_prefix_graph(other, f"{self.prefix}head/")
        self.graph.node.append(helper.make_node("Identity", [given], [other.input[0].name]))
        self.graph.node.extend(other.node)
        self.graph.initializer.extend(other.initializer)
        return dict(zip(names, other.output, strict=True))

    def model(self) -> onnx.ModelProto:
        opsets = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
        return helper.make_model_gen_version(
            self.graph, opset_imports=opsets, producer_name="rowmill"
        )
