"""What TorchDynamo notes on the nodes of its graphs."""

import re
from typing import Any

import torch
from torch import fx

_HELD = re.compile(r"G\[|L\['(self|model)'\]|\._(parameters|buffers|modules)\[")


def example_of(node: fx.Node) -> Any:
    """Return a node's value, with fake tensors and symbolic numbers, or None if it has none."""
    return node.meta.get("example_value")


def symbol_of(number: Any) -> Any:
    """Return a symbolic number's expression, or the number itself if it turned out to be fixed."""
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return number
    expression = number.node.expr
    if not expression.is_number:
        return expression
    return int(expression) if isinstance(number, torch.SymInt) else float(expression)


def source_of(placeholder: fx.Node) -> str:
    """Return the Python expression by which a graph's input is found, such as `L['self'].mask`."""
    name = getattr(getattr(placeholder.meta.get("grapharg"), "source", None), "name", "")
    return name() if callable(name) else name


def is_held(source: str) -> bool:
    """Return whether an input is found in the model or a global variable, not in the arguments."""
    return _HELD.search(source) is not None


def is_bookkeeping(node: fx.Node) -> bool:
    """Return whether a node has nothing to do with the graph's results."""
    return node.target is torch._C._log_api_usage_once


def sets_gradient_mode(node: fx.Node) -> bool:
    return node.target is torch._C._set_grad_enabled
