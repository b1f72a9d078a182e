"""The forward pass on the compiled kernels.

After a kernel has swept the caches, each line of Python costs several times what it usually does.
So all that follows from the form of a call is worked out once, as a `LookupPlan`.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rowmill.kernels.jit.launch import Launch, address_of, run, task_count
from rowmill.kernels.jit.memory import Scratch
from rowmill.kernels.tables import forward as kernels
from rowmill.kernels.tables import lookup
from rowmill.kernels.tables.rows import RowFormat
from rowmill.ops import backend, internals
from rowmill.ops.gradient.rows import TableSpec
from rowmill.ops.layout import Layout, StackLayout
from rowmill.ops.lookup import inputs
from rowmill.ops.lookup.saved import SavedLookup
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


def normalise_input(
    layout: Layout, ids: Tensor, offsets: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return the input as the kernels take it. The usual forms come back as they are."""
    if offsets is None:
        has_bags = len(layout.features) == 1 and ids.shape[1] > 1
        return ids.contiguous() if has_bags else ids, None
    if offsets.dtype != ids.dtype:
        ids, offsets = ids.long(), offsets.long()
    return ids, offsets.contiguous()


class _StackLauncher:
    """This has one stack's kernels, each compiled on first use, and their fixed arguments."""

    def __init__(
        self, stack: StackLayout, variant: lookup.LookupVariant, fixed: dict[str, int]
    ) -> None:
        self.stack, self._variant, self._fixed = stack, variant, fixed
        self.lines = len(stack.positions) * stack.lines

    @functools.cached_property
    def single(self) -> Callable[..., Launch]:
        if self.stack.maximum:
            return self.pooled
        return kernels.forward(self._variant, True).bind(**self._fixed)

    @functools.cached_property
    def pooled(self) -> Callable[..., Launch]:
        return kernels.forward(self._variant, False).bind(**self._fixed)


class LookupPlan:
    """This says how to run every call whose tensors have the types, shapes and strides of these.

    With offsets, the number of ids may differ from call to call. The input has been checked by
    `inputs.batch_size`, has passed `normalise_input`, and is one that `accepts` accepts.
    """

    def __init__(
        self,
        layout: Layout,
        weights: Sequence[Tensor],
        decays: Sequence[PendingDecay | None],
        ids: Tensor,
        offsets: Tensor | None,
        weighted: bool,
        needs_gradient: bool,
        batch: int,
    ) -> None:
        self.layout, self.batch, self.needs_gradient = layout, batch, needs_gradient
        self.features, options = len(layout.features), layout.options
        self.bags, size = self.features * batch, ids.element_size()
        self.dtype = torch.float32 if options.bits else weights[0].dtype
        self.trained_tables = [TableSpec.of(w) if w.requires_grad else None for w in weights]
        if offsets is not None:
            id_stride, feature_shift, offset_count = ids.stride(0) * size, 0, len(offsets)
        elif (length := ids.numel() // self.bags) > 1:
            id_stride, feature_shift, offset_count = size, 0, length
        else:
            down, across = ids.stride()
            id_stride, feature_shift, offset_count = down * size, (across - down * batch) * size, 1
        self.stagers = [
            Stager(stack, batch, self.dtype) for stack in layout.stacks if needs_gradient
        ]
        # It has the form of an output and no memory: `empty_like` is the quickest way to make one.
        self._like = torch.empty((), dtype=self.dtype, device=backend.CPU).expand(
            batch, layout.width
        )
        self._large = backend.is_large(batch * layout.width * self.dtype.itemsize)

        name = f"uint{options.bits}" if options.bits else backend.DTYPE_NAMES[self.dtype]
        self._launchers = []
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
                saves_entries=needs_gradient,
            )
            fixed = {
                "features": address_of(stack.feature_records),
                "feature_count": len(stack.positions),
                "width": stack.width,
                "row_stride": weight.stride(0) * weight.element_size(),
                "id_stride": id_stride,
                "feature_shift": feature_shift,
                "offset_count": offset_count,
                "batch": batch,
                "bags": self.bags,
                "out_stride": layout.width * self.dtype.itemsize,
            }
            self._launchers.append(_StackLauncher(stack, variant, fixed))

    def launches(
        self,
        weights: Sequence[Tensor],
        decays: Sequence[PendingDecay | None],
        *,
        single: bool,
        ids: int,
        count: int,
        offsets: int,
        factors: int,
        out: int,
        saved: SavedLookup | None = None,
        id_count: int | None = None,
    ) -> list[Launch]:
        """Return a launch for each stack, which fails on bad input.

        The keywords are mostly addresses.

        `single` is quicker. It needs as many ids as bags, and also fails unless each bag has one.
        A caller that fills in the number of ids later gives a stand-in as `id_count`.
        """
        entries = bounds = means = 0
        if saved is not None:
            entries, bounds, means = saved.entries, saved.bounds, saved.factors
        launches = []
        for number, launcher in enumerate(self._launchers):
            stack, decay, winners = launcher.stack, decays[number], 0
            if stack.maximum and saved is not None:
                saved.winners[stack] = Scratch(4 * len(stack.positions) * self.batch * stack.width)
                winners = saved.winners[stack].address
            launch = (launcher.single if single else launcher.pooled)(
                task_count((count // self.features + self.batch) * launcher.lines),
                weight=(weights[number] if decay is None else decay.stored).data_ptr(),
                stamps=0 if decay is None else decay.stamps.data_ptr(),
                product=0 if decay is None else backend.float64_bits(decay.product),
                ids=ids,
                id_count=count if id_count is None else id_count,
                offsets=offsets,
                sample_weights=factors,
                out=out,
                entries=entries,
                bounds=bounds,
                factors=means,
                winners=winners,
            )
            launches.append(launch)
        return launches

    def run(
        self,
        weights: Sequence[Tensor],
        decays: Sequence[PendingDecay | None],
        ids: Tensor,
        offsets: Tensor | None,
        sample_weights: Tensor | None,
        saved: SavedLookup | None,
    ) -> Tensor:
        count = ids.numel()
        if sample_weights is not None:
            sample_weights = inputs.by_feature(self.layout, sample_weights.detach())
            sample_weights = sample_weights.to(torch.float32, copy=self.needs_gradient).contiguous()
        out = torch.empty_like(self._like)
        if self._large:
            backend.use_huge_pages(out, populated=False)

        # Even with as many ids as bags, some bags may hold more than one and others none.
        for single in (True, False) if count == self.bags else (False,):
            launches = self.launches(
                weights,
                decays,
                single=single,
                ids=ids.data_ptr(),
                count=count,
                offsets=0 if offsets is None else offsets.data_ptr(),
                factors=0 if sample_weights is None else sample_weights.data_ptr(),
                out=out.data_ptr(),
                saved=saved,
            )
            if not run(b"".join(launches)):
                break
        else:
            inputs.check_values(self.layout, ids, offsets, self.batch)
            raise ValueError("the ids or offsets changed while they were being looked up")

        if saved is not None:
            saved.sample_weights = sample_weights
            if self.layout.options.by_frequency:
                _, inverse, counts = number_values(ids.reshape(-1))
                saved.inverse_counts = counts.float().reciprocal_()[inverse]
        return out


def form_of(
    weights: Sequence[Tensor],
    decays: Sequence[PendingDecay | None],
    ids: Tensor,
    offsets: Tensor | None,
    sample_weights: Tensor | None,
) -> tuple[object, ...]:
    """Return all that a plan depends on. It raises if the input is not made of ordinary tensors."""
    form = [torch.is_grad_enabled(), type(ids), ids.dtype, ids.is_cpu, ids.stride()]
    if offsets is None:
        form.append(ids.shape)
    else:
        form += type(offsets), offsets.dtype, offsets.is_cpu, offsets.stride(), offsets.shape
        form.append(0 < ids.numel() <= lookup.MAX_ENTRIES)
    for number, weight in enumerate(weights):
        if (decay := decays[number]) is None:
            form += type(weight), weight.dtype, weight.is_cpu, weight.stride(), weight.shape
            form += weight.requires_grad, weight.data_ptr() == 0
        else:
            with internals.ignoring_subclasses():
                form += decay.form, weight.requires_grad
    if sample_weights is not None:
        form += backend.in_memory(sample_weights), sample_weights.dtype
        form += sample_weights.requires_grad, sample_weights.shape == ids.shape
    return tuple(form)
