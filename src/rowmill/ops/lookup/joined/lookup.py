"""The forward pass of a joined lookup."""

import contextlib
import itertools
import operator
from array import array
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from rowmill.kernels.jit import launch
from rowmill.kernels.jit.checks import Checks, Probe
from rowmill.kernels.jit.interfaces import can_read_tensors
from rowmill.kernels.tables.lookup import MAX_ENTRIES, MAX_ROWS
from rowmill.ops import backend, internals
from rowmill.ops.layout import Layout
from rowmill.ops.lookup import eager
from rowmill.ops.lookup.joined.backward import JoinedBackward, SavedIds, attach
from rowmill.ops.lookup.joined.fields import LookupField
from rowmill.ops.lookup.joined.plan import JoinedPlan, UnplannableError
from rowmill.ops.state.decay import PendingDecay
from rowmill.ops.state.table import pending_decay, retry_if_settled, state_of, stored_rows

_MOST_PLANS = 512
_describe = operator.attrgetter("__class__", "dtype", "is_cpu")
_shape_of = operator.attrgetter("shape")
_decay_of, _stored_of, _form_of, _stamps_of, _product_of = map(
    operator.attrgetter, ("decay", "stored", "form", "stamps", "product")
)


def _forms(decays: Sequence[PendingDecay]) -> list[object]:
    """Return the shapes, strides and addresses of the rows on which decay is pending."""
    return [*map(_form_of, decays), *map(Tensor.data_ptr, map(_stored_of, decays))]


def suits_joining(weight: Tensor, layout: Layout) -> bool:
    """Return whether the joined kernels can make a single table's lookup in this weight."""
    table, options, stored = layout.features[0], layout.options, stored_rows(weight)
    if not backend.is_table(stored, packed=options.bits > 0):
        return False
    try:
        eager.check_weights(layout, [stored])
    except (ValueError, TypeError):
        return False
    return (
        (options.bits > 0 or weight.dtype == torch.float32)
        and 0 < table.rows <= MAX_ROWS
        and table.pooling != "max"
        and not options.by_frequency
        and weight.is_leaf
    )


class JoinedLookup:
    """Looks up many fields at once, for as long as `checks` hold and it is not stale.

    Those watch the weights and the modes of running, the gradient mode among them.

    Args:
        fields: what is looked up. `is_possible` must accept them.
        shapes: the shape of a sample in each output. The fields cover all of it.
        source_shapes: the shape of a sample that some sources must have, by their numbers.
    """

    def __init__(
        self,
        fields: Sequence[LookupField],
        shapes: Sequence[tuple[int, ...]],
        source_shapes: Mapping[int, tuple[int, ...]],
    ) -> None:
        self._fields, self._shapes, self._source_shapes = fields, shapes, source_shapes
        # These number the sources that offsets divide, and those whose shape gives the batch size.
        self.flat = list(dict.fromkeys(f.source for f in fields if f.offsets is not None))
        self.shaped = list({f.source if f.offsets is None else f.offsets for f in fields})
        self._plans: dict[tuple[object, ...], JoinedPlan | None] = {}
        self._backward = JoinedBackward(fields, len(shapes))
        self.needs_gradient = bool(self._backward.weights)

        weights = {id(field.weight): field.weight for field in fields}
        decays = {key: pending_decay(weight) for key, weight in weights.items()}
        self._decaying = {key: state_of(weights[key]) for key, own in decays.items() if own}
        self._decaying_forms = _forms([own for own in decays.values() if own])
        self.needs_python = self.needs_gradient or bool(self._decaying)  # in every call

        probes = [*backend.KERNEL_PROBES, *backend.AUTOGRAD_PROBES]
        for key, weight in weights.items():
            probes.append((Probe.TYPE, weight, None))  # which tells whether decay is pending
            if key not in self._decaying:
                probes.append((Probe.TENSOR, weight, None))
            if torch.is_grad_enabled():
                probes.append((Probe.ITEM, vars(state_of(weight)), "admissions"))
                probes.append((Probe.ATTRIBUTE, weight, "requires_grad"))
        self.checks = Checks(probes, fields)
        # The checks miss a step that another thread made just now, and a decaying table's move.
        self.is_stale = list(map(pending_decay, weights.values())) != list(decays.values())

    @staticmethod
    def is_possible(fields: Sequence[LookupField]) -> bool:
        """Return whether a joined lookup of these fields can be made now."""
        if internals.is_transformed() or not (backend.kernels_allowed() and can_read_tensors()):
            return False
        return all(
            suits_joining(field.weight, field.layout) and state_of(field.weight).admissions is None
            for field in fields
        )

    def plan(self, sources: Sequence[Tensor]) -> JoinedPlan | None:
        """Return the plan for these sources, or None if the kernels cannot read them."""
        try:
            key = (
                *map(_describe, sources),
                *map(Tensor.stride, sources),
                *map(Tensor.is_neg, sources),
                *map(_shape_of, map(sources.__getitem__, self.shaped)),
            )
        except (AttributeError, TypeError, RuntimeError):  # they are not ordinary tensors
            return None
        if (plan := self._plans.get(key)) is None:
            if any(sources[n].shape[1:] != shape for n, shape in self._source_shapes.items()):
                return None
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            with contextlib.suppress(UnplannableError):
                places = self._backward.places
                plan = JoinedPlan(
                    self._fields, self._shapes, self.flat, list(self._decaying), places, sources
                )
                self._plans[key] = plan
        return plan

    def run(self, sources: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """Return the outputs, or None if the sources are unusual or hold a bad id or offset."""
        if not self._decaying:
            return self._run(sources, ())
        return retry_if_settled(self._run_decaying, sources)

    def _run_decaying(self, sources: Sequence[Tensor]) -> Sequence[Tensor] | None:
        decays = list(map(_decay_of, self._decaying.values()))
        if None in decays or _forms(decays) != self._decaying_forms:
            self.is_stale = True
            return None
        stamps = map(Tensor.data_ptr, map(_stamps_of, decays))
        products = array("q", array("d", map(_product_of, decays)).tobytes())
        return self._run(sources, itertools.chain(*zip(stamps, products, strict=True)))

    def _run(
        self, sources: Sequence[Tensor], decay_words: Iterable[int]
    ) -> Sequence[Tensor] | None:
        if (plan := self.plan(sources)) is None:
            return None
        try:
            words = array("q", map(Tensor.data_ptr, sources))
        except RuntimeError:  # a sparse tensor has strides, but no address
            return None
        lengths = list(map(Tensor.numel, map(sources.__getitem__, self.flat)))
        bounds = plan.bounds(lengths)
        if 0 in words or bounds[-1] > MAX_ENTRIES:
            return None
        outputs = list(map(torch.empty_like, plan.examples))
        words.extend(map(Tensor.data_ptr, outputs))
        words.extend(lengths)
        words.extend(decay_words)
        if not self.needs_gradient:
            return None if launch.run(plan.launches(launch.address_of(words))) else outputs
        saved = SavedIds(bounds, plan.batch)
        launches = plan.launches(
            launch.address_of(words), saved.entries, launch.address_of(bounds), saved.factors
        )
        return None if launch.run(launches) else attach(self._backward, saved, outputs)
