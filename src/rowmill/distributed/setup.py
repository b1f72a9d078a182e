"""`distribute`, which shards a model's tables and runs the rest under DDP."""

import collections
import contextlib
import itertools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rowmill.distributed import gradients, splitting
from rowmill.distributed.communicator import Communicator, Purpose
from rowmill.distributed.joining import join
from rowmill.distributed.lockstep import Lockstep
from rowmill.distributed.placement import Placement
from rowmill.distributed.remote import ShardedLookup
from rowmill.nn.access import TableAccess, TableModule, table_modules
from rowmill.nn.keys import as_integer
from rowmill.nn.tables import Tables
from rowmill.ops.state.table import gives_stored_rows

Model = TypeVar("Model", bound=nn.Module)

_NO_LIMIT = 2**63


class _ModulePlan(NamedTuple):
    """This says what is to become of one module that holds tables."""

    name: str
    tables: TableAccess
    placement: Placement
    remote: bool  # If not, the module stays whole and DDP averages its gradient.


def distribute(
    model: Model, *, placement: str = "rows", replicate_bytes: int = 1 << 20, **ddp_options: object
) -> Model:
    """Spread `model` over the ranks of `torchrun`, in place, and return it.

    Rowmill's tables are sharded, and the rest runs under DistributedDataParallel, whose `no_sync`
    the model gains. Gradients are averaged over ranks. Tables that were built with `device="meta"`
    get their values here, each rank making only its own rows. In a single process, that is all.

    Args:
        placement: "rows" cuts each table into equal ranges of rows. "auto" leaves tables whole on
            one rank each as far as that keeps the ranks in balance, which is usually faster.
        replicate_bytes: tables of at most this size are copied to every rank.
        ddp_options: keywords for DistributedDataParallel.
    """
    if not isinstance(model, nn.Module) or isinstance(model, DistributedDataParallel):
        raise TypeError(f"model must be a plain torch.nn.Module, not {type(model).__name__}")
    if placement not in ("rows", "auto"):
        raise ValueError(f"placement must be 'rows' or 'auto', not {placement!r}")
    if as_integer("replicate_bytes", replicate_bytes) < 0:
        raise ValueError(f"replicate_bytes must not be negative, not {replicate_bytes}")
    if any(lockstep_of(module) for module in model.modules()):
        raise ValueError("the model is already distributed")
    if join() == 1:
        for plan in _plan(model, _NO_LIMIT, False, 0, 1):
            if plan.tables.weights[0].is_meta:
                splitting.check(plan.name, plan.tables)
                splitting.split(plan.tables, plan.placement, None)
        vars(model).update(no_sync=contextlib.nullcontext)
        return model

    lockstep = Lockstep(communicator := Communicator())
    with communicator.failing_together():
        plans = _plan(
            model, replicate_bytes, placement == "auto", communicator.rank, communicator.size
        )
        for plan in plans:
            splitting.check(plan.name, plan.tables)
        _compare(communicator, plans)
    for plan in plans:
        if plan.remote or plan.tables.weights[0].is_meta:
            splitting.split(plan.tables, plan.placement, communicator)
        if plan.remote:
            _connect(lockstep, plan.tables, plan.placement)
    forward, no_sync = _data_parallel(model, lockstep, ddp_options)
    vars(model).update(forward=forward, no_sync=no_sync, _lockstep=lockstep)
    return model


def lockstep_of(module: nn.Module) -> Lockstep | None:
    """Return the lockstep of a distributed model, or of one of its table modules."""
    remote = TableAccess(module).remote if isinstance(module, TableModule) else None
    return remote.lockstep if remote else vars(module).get("_lockstep")


def _plan(model: nn.Module, limit: int, auto: bool, rank: int, size: int) -> list[_ModulePlan]:
    uses = collections.Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
    plans = []
    for name, tables in table_modules(model):
        if tables.weights[0].dtype == torch.uint8:
            continue
        name, module, remote = name or "the model", tables.module, True
        placement = splitting.place(tables, limit, auto, rank, size)
        if not isinstance(module, Tables):
            if module.max_norm is not None and size > 1:
                raise ValueError(
                    f"{name} has a max_norm, which each rank would apply to other rows; give the "
                    "optimizer max_norm instead"
                )
            remote = module.sparse or not placement.replicated.all()
        if any(uses[id(weight)] != 1 for weight in tables.weights):
            if not placement.replicated.all():
                warnings.warn(f"{name} is tied or parametrized, so it is not sharded", stacklevel=3)
            placement, remote = splitting.place(tables, _NO_LIMIT, auto, rank, size), False
        plans.append(_ModulePlan(name, tables, placement, remote))
    made = {
        tensor
        for plan in plans
        for tensor in (*plan.tables.module.parameters(), *plan.tables.module.buffers())
    }
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if tensor.is_meta and tensor not in made:
            raise ValueError(f"{name} is on the meta device, where only rowmill's tables may be")
    return plans


def _compare(communicator: Communicator, plans: list[_ModulePlan]) -> None:
    def describe(plan: _ModulePlan) -> list[object]:
        weights = [(w.dtype, w.requires_grad, w.is_meta) for w in plan.tables.weights]
        keys = getattr(plan.tables.key_maps, "tables", ())
        places = plan.placement.replicated.tolist(), plan.placement.whole_on.tolist()
        return [plan.name, plan.placement.tables, places, weights, keys]

    found = communicator.gather(Purpose.SETTING_UP, [repr(describe(plan)) for plan in plans])
    for rank, other in enumerate(found):
        for first, second in itertools.zip_longest(found[0], other):
            if first != second:
                raise ValueError(f"the tables differ: {first} on rank 0, {second} on rank {rank}")


def _connect(lockstep: Lockstep, tables: TableAccess, placement: Placement) -> None:
    tables.connect(ShardedLookup(lockstep, tables, placement))
    if not placement.replicated.all():
        tables.module.register_state_dict_pre_hook(_refuse_state_dict)
    for weight in tables.weights:
        frozen = not weight.requires_grad
        weight.requires_grad_().register_hook(gradients.refuse_direct_use)
        weight.requires_grad_(not frozen)


def _refuse_state_dict(*_: object) -> None:
    """Saving the first rank's, as is usual under DDP, would lose all other rows."""
    if not gives_stored_rows():
        raise RuntimeError(
            "a sharded table has no state_dict, since each rank has only its own rows; call "
            "rm.save and rm.load on every rank"
        )


class _LockstepForward(nn.Module):
    """This is the model's own forward, with the ranks kept in step. DDP wraps this."""

    def __init__(self, model: nn.Module, lockstep: Lockstep) -> None:
        super().__init__()
        self.model, self._forward, self._lockstep = model, model.forward, lockstep

    def forward(self, *args: object, **kwargs: object) -> object:
        with self._lockstep.forward_pass() as outputs:
            outputs.append(self._forward(*args, **kwargs))
        return outputs[0]


def _data_parallel(
    model: nn.Module, lockstep: Lockstep, options: dict[str, Any]
) -> tuple[Callable[..., object], Callable[..., object]]:
    """Return the model's new `forward` and `no_sync`."""
    inner = _LockstepForward(model, lockstep)
    modules = [owner.tables.module for owner in lockstep.owners]
    ours = {t for module in modules for t in (*module.parameters(), *module.buffers())}
    tensors = [
        *inner.named_parameters(remove_duplicate=False),
        *inner.named_buffers(remove_duplicate=False),
    ]
    if not any(tensor.requires_grad and tensor not in ours for _, tensor in tensors):
        if options:
            raise ValueError(f"the model has no dense parameter to train, so {options} do nothing")
        for tensor in {tensor: None for _, tensor in tensors if tensor not in ours}:
            lockstep.communicator.broadcast(values := tensor.detach().contiguous())
            tensor.detach().copy_(values)
        return inner.forward, contextlib.nullcontext
    ignored = [name for name, tensor in tensors if tensor in ours]
    inner._ddp_params_and_buffers_to_ignore = ignored  # type: ignore[assignment]
    # Without this, a layer that only some ranks use would leave the others waiting.
    options = {"find_unused_parameters": not options.get("static_graph")} | options
    parallel = DistributedDataParallel(inner, **options)
    return parallel.forward, parallel.no_sync
