"""`rm.explain`: what fusing does with a model."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rowmill.fusion.findings import Findings
from rowmill.fusion.forward import FusedForward, home_of_forward, replaced_forward
from rowmill.fusion.layer_forwards import encoder_forward, temporary_layer_forwards
from rowmill.fusion.modes import kernels_can_run
from rowmill.fusion.refusal import Cause
from rowmill.nn.tables import Tables

_ROW_WISE = (
    "penalise only the rows that were looked up, or give the optimizer a weight_decay, "
    'which decay="exact" applies to all rows'
)


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `rm.explain` found. Print it.

    Attributes:
        stretches: the number of torch's calls in each compiled stretch.
        left_to_torch: each thing that is not compiled, with its place in the code.
        dense_gradients: for each table whose gradient is dense, the cause and the remedy.
    """

    stretches: list[int]
    left_to_torch: list[Cause]
    dense_gradients: dict[str, str]

    def __repr__(self) -> str:
        count = len(self.stretches)
        lines = [f"Compiled: {sum(self.stretches)} operations in {count} stretch"]
        lines[0] += "." if count == 1 else "es."
        lines.append("Left to torch:" if self.left_to_torch else "Left to torch: nothing.")
        lines += [f"  {cause}" for cause in self.left_to_torch]
        tables: dict[str, list[str]] = {}
        for name, advice in self.dense_gradients.items():
            tables.setdefault(advice, []).append(name)
        if tables:
            lines.append("Tables with a dense gradient, whose every row a step must visit:")
        for advice, names in tables.items():
            others = f" and {len(names) - 3} more" if len(names) > 3 else ""
            lines.append(f"  {', '.join(names[:3])}{others}: {advice}")
        return "\n".join(lines)


def _why_dense(module: nn.Module, weight: Tensor, findings: Findings) -> str | None:
    if (where := findings.where_read(weight)) is not None:
        return (
            "forward reads the whole weight, as a penalty on whole tables or a product with all "
            f"rows does. For a penalty, {_ROW_WISE}; for a product, look up a sample of rows."
            f"\n    {where}"
        )
    if not getattr(module, "sparse", True):
        return "it has sparse=False. Set sparse=True, or call rm.convert(model)."
    if type(weight.grad) is Tensor and not weight.grad.is_sparse:
        return (
            "its gradient is dense now, so something outside forward reads the whole weight, such "
            f"as a penalty in the loss. Instead, {_ROW_WISE}."
        )
    return None


def _dense_gradients(model: nn.Module, findings: Findings) -> dict[str, str]:
    found, seen = {}, set[int]()
    for name, module in model.named_modules():
        if isinstance(module, Tables | nn.Embedding | nn.EmbeddingBag):
            for weight in module.parameters():
                if weight.requires_grad and id(weight) not in seen:
                    seen.add(id(weight))
                    if (advice := _why_dense(module, weight, findings)) is not None:
                        found[name or type(module).__name__] = advice
    return found


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Restore the buffers and the random state afterwards, and admit no raw keys meanwhile."""
    tables = [module for module in model.modules() if isinstance(module, Tables)]
    training = [module for module in tables if module.training]
    of_tables = {id(buffer) for module in tables for buffer in module.buffers()}
    buffers = [(own, own.clone()) for own in model.buffers() if id(own) not in of_tables]
    try:
        for module in training:
            module.training = False
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module in training:
            module.training = True
        for buffer, before in buffers:
            if buffer.layout is torch.strided and not torch.equal(buffer, before):
                buffer.data.copy_(before)


def explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> Explanation:
    """Say what `rm.fuse` compiles of a call, what it leaves to torch, and why.

    It also names the tables whose gradients are dense, with the remedy. The model's `forward` is
    called once, in its present mode. Its buffers and torch's random state are restored afterwards,
    and it is neither fused nor unfused by this.

    Args:
        model: a module, fused or not.
        args: the arguments of the call.
        kwargs: likewise.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    present = dict.get(*home_of_forward(model))
    frozen = isinstance(present, FusedForward) and present.frozen
    replaced = replaced_forward(model) or encoder_forward(model)
    fused = FusedForward(model, "fp32", replaced, frozen=frozen)
    fused.may_be_lazy = False
    with _leaving_no_trace(model), temporary_layer_forwards(model):
        fused(*args, **kwargs)
    findings = fused.findings
    if findings.failure is not None:
        findings.add_cause(findings.failure)
    elif not kernels_can_run():
        findings.add_cause(
            Cause("everything, under ROWMILL_PORTABLE, autocast or a mode of torch's")
        )
    elif not (findings.stretches or findings.causes):
        findings.add_cause(Cause("everything, for nothing works on float32 samples on the CPU"))
    return Explanation(findings.stretches, list(findings.causes), _dense_gradients(model, findings))
