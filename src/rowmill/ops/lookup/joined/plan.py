"""The launches of a joined lookup, worked out once for each geometry of its sources."""

import itertools
import math
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rowmill.kernels.jit.launch import Launch, address_of, task_count
from rowmill.kernels.tables.joined import FieldRecord, FieldVariant, pool_fields
from rowmill.kernels.tables.lookup import MAX_ENTRIES, LookupVariant
from rowmill.kernels.tables.rows import RowFormat
from rowmill.ops import backend
from rowmill.ops.lookup.joined.fields import LookupField
from rowmill.ops.state.table import stored_rows

_INTEGERS = (torch.int64, torch.int32)
ID_DTYPES = (*_INTEGERS, torch.float32, torch.float64)
_TYPICAL_BAG = 8  # ids, for choosing the number of tasks where offsets decide


class UnplannableError(Exception):
    """The kernels cannot take these sources."""


class FieldPlace(NamedTuple):
    """Where a field that gets a gradient stands among others, as `FieldRecord` has it."""

    position: int
    slot: int


class _IdLocation(NamedTuple):
    """Where a field's ids lie in their source, in elements."""

    batch: int
    start: int
    stride: int
    bag_length: int  # or 0 if there are offsets


def _locate(field: LookupField, sources: Sequence[Tensor]) -> _IdLocation:
    ids = sources[field.source]
    if field.element is not None:
        if (
            ids.dtype not in ID_DTYPES
            or ids.dim() == 0
            or field.element >= math.prod(ids.shape[1:])
        ):
            raise UnplannableError
        start = np.dot(np.unravel_index(field.element, (1, *ids.shape[1:])), ids.stride())
        return _IdLocation(len(ids), int(start), ids.stride(0), 1)
    if ids.dtype not in _INTEGERS:
        raise UnplannableError
    if field.offsets is None:
        if ids.dim() != 2 or not ids.is_contiguous():
            raise UnplannableError
        return _IdLocation(len(ids), 0, 1, ids.shape[1])
    offsets = sources[field.offsets]
    if ids.dim() != 1 or offsets.dim() != 1 or offsets.dtype != ids.dtype or offsets.stride(0) != 1:
        raise UnplannableError
    return _IdLocation(
        len(offsets) - 1 if field.layout.options.closed else len(offsets), 0, ids.stride(0), 0
    )


def _variant(field: LookupField, ids: Tensor, trains: bool, decays: bool) -> FieldVariant:
    options, is_padded = field.layout.options, field.table.padding is not None
    lookup = LookupVariant(
        rows=RowFormat.of(f"uint{options.bits}" if options.bits else "float32", field.table.width),
        id_size=ids.element_size(),
        has_offsets=field.offsets is not None,
        weighted=False,
        maximum=False,
        skips=is_padded,
        reads_padding=is_padded and options.reads_padding,
        decays=decays,
        saves_entries=trains,
    )
    return FieldVariant(lookup, ids.is_floating_point(), field.element is not None)


class JoinedPlan:
    """Runs the fields on sources that have the types, shapes and strides of these.

    Flat ids may have any length. A call's *words* are the addresses of its sources and of its
    outputs, the lengths of the flat sources, and two for each table that has decay pending.

    Args:
        fields: what is looked up.
        shapes: the shape of a sample in each output.
        flat: the numbers of the sources that offsets divide.
        decaying: the ids of the weights that have decay pending.
        places: those of the fields that get a gradient, by their numbers.
        sources: examples of the sources.
    """

    def __init__(
        self,
        fields: Sequence[LookupField],
        shapes: Sequence[tuple[int, ...]],
        flat: Sequence[int],
        decaying: Sequence[int],
        places: Mapping[int, FieldPlace],
        sources: Sequence[Tensor],
    ) -> None:
        if not all(map(backend.in_memory, sources)):
            raise UnplannableError
        located = [_locate(field, sources) for field in fields]
        self.batch = batch = located[0].batch
        fixed_ids = batch * sum(ids.bag_length or 1 for ids in located)
        if any(ids.batch != batch for ids in located) or not 0 < fixed_ids <= MAX_ENTRIES:
            raise UnplannableError
        # These have the form of the outputs and no memory, for `empty_like`.
        number = torch.empty((), dtype=torch.float32, device=backend.CPU)
        self.examples = [number.expand(batch, *shape) for shape in shapes]

        count_words = {source: len(sources) + len(shapes) + n for n, source in enumerate(flat)}
        first_decay_word = len(sources) + len(shapes) + len(flat)
        decay_words = dict(zip(decaying, itertools.count(first_decay_word, 2)))
        records: dict[tuple[FieldVariant, int], array] = {}
        work: dict[tuple[FieldVariant, int], int] = {}
        for index, (field, ids) in enumerate(zip(fields, located, strict=True)):
            table, size = field.table, sources[field.source].element_size()
            stored, decays = stored_rows(field.weight), id(field.weight) in decay_words
            record = FieldRecord(
                field.source,
                ids.start * size,
                ids.stride * size,
                ids.bag_length,
                offsets_word=field.offsets or 0,
                count_word=count_words.get(field.source, 0),
                closed=field.layout.options.closed,
                weight=stored.data_ptr(),
                row_stride=stored.stride(0) * stored.element_size(),
                decay_word=decay_words.get(id(field.weight), 0),
                rows=table.rows,
                mean=table.pooling == "mean",
                has_padding=table.padding is not None,
                padding=table.padding or 0,
                out_word=len(sources) + field.output,
                out_stride=4 * math.prod(shapes[field.output]),
                column=field.column,
                **places.get(index, FieldPlace(0, 0))._asdict(),
            )
            key = _variant(field, sources[field.source], index in places, decays), table.width
            records.setdefault(key, array("q")).extend(record)
            lines = batch * (1 + (ids.bag_length or _TYPICAL_BAG)) * (1 + table.width // 16)
            work[key] = work.get(key, 0) + lines
        self._records = records
        self._kernels = [
            (
                work[variant, width],
                pool_fields(variant).bind(
                    fields=address_of(words),
                    field_count=len(words) // len(FieldRecord._fields),
                    width=width,
                    batch=batch,
                ),
            )
            for (variant, width), words in records.items()
        ]

        # Each trained field's number of ids is one of these counts, or else a flat source's length.
        trained = sorted(places, key=places.__getitem__)
        self._counts = [batch * located[index].bag_length for index in trained]
        self._count_choices = [
            position
            if fields[index].offsets is None
            else len(trained) + flat.index(fields[index].source)
            for position, index in enumerate(trained)
        ]
        self._fixed_bounds = self._bounds([0] * len(flat))

    def _bounds(self, lengths: list[int]) -> array:
        counts = map((self._counts + lengths).__getitem__, self._count_choices)
        return array("q", itertools.accumulate(counts, initial=0))

    def bounds(self, lengths: list[int]) -> array:
        """Return where each trained field's entries start, given the flat sources' lengths."""
        return self._bounds(lengths) if lengths else self._fixed_bounds

    def launches(self, words: int, entries: int = 0, bounds: int = 0, factors: int = 0) -> Launch:
        """Return the launches, which fail on bad input. The arguments are addresses."""
        return b"".join(
            [
                prepare(
                    task_count(lines), words=words, entries=entries, bounds=bounds, factors=factors
                )
                for lines, prepare in self._kernels
            ]
        )
