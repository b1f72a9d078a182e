"""The forward pass on the compiled kernels.

After a kernel has swept the caches, each line of Python costs several times what it usually does.
So all that follows from the form of a call is worked out once, as a `LookupPlan`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rowmill.kernels.jit.launch import Kernel, address_of, task_count
from rowmill.kernels.jit.memory import Scratch
from rowmill.kernels.tables import forward as kernels
from rowmill.kernels.tables import lookup
from rowmill.kernels.tables.rows import RowFormat
from rowmill.ops import backend
from rowmill.ops.gradient.rows import TableSpec
from rowmill.ops.layout import Layout, StackLayout
from rowmill.ops.lookup import inputs
from rowmill.ops.lookup.staging import Stager
from rowmill.ops.state.decay import PendingDecay
from rowmill.ops.unique import number_values


def accepts(
    layout: Layout,
    weights: Sequence[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
    batch: int,
) -> bool:
    given = [tensor for tensor in (ids, offsets, sample_weights) if tensor is not None]
    return (
        backend.kernels_allowed()
        and all(map(backend.in_memory, given))
        and all(backend.is_table(weight, packed=layout.options.bits > 0) for weight in weights)
        and all(weight.shape[0] <= lookup.MAX_ROWS for weight in weights)
        and 0 < ids.numel() <= lookup.MAX_ENTRIES
        and batch * len(layout.features) <= lookup.MAX_ENTRIES
    )


def tidy(layout: Layout, ids: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The input as the kernels take it. The usual forms come back as they are."""
    if offsets is None:
        has_bags = len(layout.features) == 1 and ids.shape[1] > 1
        return ids.contiguous() if has_bags else ids, None
    if offsets.dtype != ids.dtype:
        ids, offsets = ids.long(), offsets.long()
    return ids, offsets.contiguous()


def decay_arguments(pending: PendingDecay | None) -> tuple[int, int]:
    if pending is None:
        return 0, 0
    return pending.stamps.data_ptr(), backend.float64_bits(pending.product)


class Record:
    """All that a backward pass needs of the input, in memory that the caller cannot refill."""

    sample_weights: Tensor | None = None
    shares: Tensor | None = None  # 1 / each id's frequency

    def __init__(self, plan: "LookupPlan", count: int) -> None:
        self.plan, self.count = plan, count
        self.memory = Scratch(8 * (count + plan.features + 1) + 4 * plan.bags)
        self.entries = self.memory.address
        self.bounds = self.entries + 8 * count
        self.factors = self.bounds + 8 * (plan.features + 1)
        self.winners: dict[StackLayout, Scratch] = {}

    def view(self, address: int, count: int, dtype: torch.dtype) -> Tensor:
        start = address - self.memory.address
        part = self.memory.block[start : start + count * dtype.itemsize]
        return torch.from_numpy(part).view(dtype)


class _Launch:
    """One stack's kernels, each compiled on first use, and the arguments that never change."""

    def __init__(
        self, stack: StackLayout, variant: lookup.LookupVariant, fixed: tuple[int, ...]
    ) -> None:
        self.stack, self._variant, self.fixed = stack, variant, fixed
        self.lines = len(stack.positions) * stack.lines

    @functools.cached_property
    def single(self) -> Kernel:
        return kernels.forward(self._variant, True)

    @functools.cached_property
    def pooled(self) -> Kernel:
        return kernels.forward(self._variant, False)


class LookupPlan:
    """How to run every call whose tensors have the types, shapes and strides of these.

    With offsets, the number of ids may differ from call to call. The input has been checked by
    `inputs.batch_size`, is `tidy`, and is one that `accepts` accepts.
    """

    def __init__(
        self,
        layout: Layout,
        weights: Sequence[Tensor],
        decays: Sequence[PendingDecay | None],
        ids: Tensor,
        offsets: Tensor | None,
        weighted: bool,
        records: bool,
        batch: int,
    ) -> None:
        self.layout, self.batch, self.records = layout, batch, records
        self.features, options = len(layout.features), layout.options
        self.bags, size = self.features * batch, ids.element_size()
        self.dtype = torch.float32 if options.bits else weights[0].dtype
        self.tables = [TableSpec.of(weight) for weight in weights]
        if offsets is not None:
            place = (ids.stride(0) * size, 0, len(offsets))
        elif (length := ids.numel() // self.bags) > 1:
            place = (size, 0, length)
        else:
            down, across = ids.stride()
            place = (down * size, (across - down * batch) * size, 1)
        self.stagers = [Stager(stack, batch, self.dtype) for stack in layout.stacks if records]
        self._large = backend.is_large(batch * layout.width * self.dtype.itemsize)

        name = f"uint{options.bits}" if options.bits else backend.DTYPE_NAMES[self.dtype]
        self._launches = []
        for stack, weight, pending in zip(layout.stacks, weights, decays, strict=True):
            variant = lookup.LookupVariant(
                rows=RowFormat.of(name, stack.width),
                id_size=size,
                has_offsets=offsets is not None,
                weighted=weighted,
                maximum=stack.maximum,
                skips=stack.skips,
                reads_padding=options.reads_padding and stack.skips,
                decays=pending is not None,
                records=records,
            )
            fixed = (
                *(address_of(stack.feature_records), len(stack.positions), stack.width),
                *(weight.stride(0) * weight.element_size(), *place, batch, self.bags),
                layout.width * self.dtype.itemsize,
            )
            self._launches.append(_Launch(stack, variant, fixed))

    def run(
        self,
        weights: Sequence[Tensor],
        decays: Sequence[PendingDecay | None],
        ids: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
        record: Record | None,
    ) -> Tensor:
        factors, count = 0, ids.numel()
        if sample_weights is not None:
            sample_weights = inputs.by_feature(self.layout, sample_weights.detach())
            sample_weights = sample_weights.to(torch.float32, copy=self.records).contiguous()
            factors = sample_weights.data_ptr()
        out = torch.empty(self.batch, self.layout.width, dtype=self.dtype, device=backend.CPU)
        if self._large:
            backend.use_huge_pages(out, populated=False)
        starts = 0 if offsets is None else offsets.data_ptr()
        notes = (0, 0, 0) if record is None else (record.entries, record.bounds, record.factors)
        given = (ids.data_ptr(), count, starts, factors, out.data_ptr(), *notes)

        for number, launch in enumerate(self._launches):
            stack, winners, pending = launch.stack, 0, decays[number]
            if stack.maximum and record is not None:
                record.winners[stack] = Scratch(4 * len(stack.positions) * self.batch * stack.width)
                winners = record.winners[stack].address
            arguments = (
                task_count((count // self.features + self.batch) * launch.lines),
                *launch.fixed,
                weights[number].data_ptr(),
                *((0, 0) if pending is None else decay_arguments(pending)),
                *given,
                winners,
            )
            # Even with as many ids as bags, some bags may hold more than one and others none.
            if count == self.bags and not stack.maximum and not launch.single(*arguments):
                continue
            if launch.pooled(*arguments):
                inputs.check_values(self.layout, ids, offsets, self.batch)
                raise ValueError("the ids or offsets changed while they were being looked up")

        if record is not None:
            record.sample_weights = sample_weights
            if self.layout.options.by_frequency:
                _, inverse, counts = number_values(ids.reshape(-1))
                record.shares = counts.float().reciprocal_()[inverse]
        return out


def form_of(
    weights: Sequence[Tensor],
    decays: Sequence[PendingDecay | None],
    ids: Any,
    offsets: Any,
    sample_weights: Any,
) -> tuple[Any, ...]:
    """All that a plan depends on. It raises if the input is not made of ordinary tensors."""
    form = [torch.is_grad_enabled(), type(ids), ids.dtype, ids.is_cpu, ids.stride()]
    if offsets is None:
        form.append(ids.shape)
    else:
        form += type(offsets), offsets.dtype, offsets.is_cpu, offsets.stride(), offsets.shape
        form.append(0 < ids.numel() <= lookup.MAX_ENTRIES)
    for number, weight in enumerate(weights):
        form += type(weight), weight.dtype, weight.is_cpu, weight.stride(), weight.shape
        form += weight.requires_grad, weight.data_ptr() == 0, decays[number] is None
    if sample_weights is not None:
        form += backend.in_memory(sample_weights), sample_weights.dtype
        form += sample_weights.requires_grad, sample_weights.shape == ids.shape
    return tuple(form)
