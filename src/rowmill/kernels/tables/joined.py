"""The forward kernel of a joined lookup, whose tables and ids each lie at an address of their own.

A *field* is one bag for each sample. The kernel pools every field as `lookup` pools a feature, and
takes all fields through a block of samples before the next, so that ids and outputs stay cached.
"""

from typing import Any, NamedTuple

from rowmill.kernels.jit.code import (
    F32,
    F64,
    I64,
    Array,
    Operand,
    Value,
    as_value,
    local_array,
    loop,
    minimum,
    record,
    select,
)
from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.tables.lookup import (
    MAX_ROWS,
    BagInput,
    BagRun,
    FeatureRecord,
    LookupArguments,
    LookupVariant,
)

_BLOCK_SAMPLES = 128
_FLOAT_TYPES = {4: F32, 8: F64}
_BAD_ID = -2


class FieldRecord(NamedTuple):
    """This is one field, as int64s in memory. A *word* is a position in a call's list."""

    ids_word: Any  # the address of the tensor that holds the ids
    ids_start: Any  # in bytes, as the strides are
    id_stride: Any
    bag_length: Any  # without offsets
    offsets_word: Any
    count_word: Any  # with offsets, the number of ids
    closed: Any  # 1 if the offsets end with that number
    weight: Any  # the table's address
    row_stride: Any
    decay_word: Any  # if decay is pending, the address of the stamps; the next has the product
    rows: Any
    mean: Any
    has_padding: Any
    padding: Any
    out_word: Any
    out_stride: Any
    column: Any  # where the field starts in a row of its output
    position: Any  # among the fields that note entries
    slot: Any  # among those whose gradients are staged together


class FieldVariant(NamedTuple):
    lookup: LookupVariant
    float_ids: bool
    single: bool  # every bag has one id


class _TruncatedIds(Array):
    """This reads floats as `Tensor.long` would cast them, or as a bad id if they name no row."""

    def __getitem__(self, index: Operand) -> Value:
        value = super().__getitem__(index)
        return select((value > -1) & (value < MAX_ROWS + 1), value.to(I64), _BAD_ID)


class _FloatInput(BagInput):
    def ids(self, feature: FeatureRecord) -> Array:
        integers = super().ids(feature)
        return _TruncatedIds(integers.address, _FLOAT_TYPES[self._variant.id_size], integers.stride)


@kernel
def pool_fields(
    variant: FieldVariant,
    /,
    task: Task,
    fields: Value,
    field_count: Value,
    width: Value,
    batch: Value,
    words: Value,
    entries: Value,
    bounds: Value,
    factors: Value,
) -> None:
    """Pool the fields' bags. Returns 1, with the outputs unfinished, if an id or offset is bad.

    When the variant notes entries, those of the field at position p start at `bounds[p]`.
    """
    given, zero, own_bounds = Array(words), as_value(0), local_array(I64, 2)
    low, high = task.share(batch)
    with loop(low, high, _BLOCK_SAMPLES) as first:
        with loop(0, field_count) as number:
            field = FieldRecord(*record(fields, number, len(FieldRecord._fields)))
            if variant.lookup.has_offsets:
                offset_count, id_count = batch + field.closed, given[field.count_word]
            else:
                offset_count = as_value(1) if variant.single else field.bag_length
                id_count = batch * offset_count
            saves, decays = variant.lookup.saves_entries, variant.lookup.decays
            arguments = LookupArguments(*[zero] * len(LookupArguments._fields))._replace(
                batch=batch,
                bags=batch,
                width=width,
                weight=field.weight,
                row_stride=field.row_stride,
                stamps=given[field.decay_word] if decays else zero,
                product=given[field.decay_word + 1] if decays else zero,
                ids=given[field.ids_word] + field.ids_start,
                id_stride=field.id_stride,
                id_count=id_count,
                offsets=given[field.offsets_word],
                offset_count=offset_count,
                out=given[field.out_word],
                out_stride=field.out_stride,
                entries=Array(entries).at(Array(bounds)[field.position]) if saves else zero,
                bounds=own_bounds.address,
                factors=Array(factors, F32).at(field.position * batch),
            )
            feature = FeatureRecord(
                position=zero,
                base=zero,
                rows=field.rows,
                column=field.column,
                mean=field.mean,
                has_padding=field.has_padding,
                padding=field.padding,
                has_absent=zero,
            )
            bags = (_FloatInput if variant.float_ids else BagInput)(variant.lookup, task, arguments)
            run = BagRun(variant.lookup, bags, arguments, feature, field.slot)
            run.pool(first, minimum(first + _BLOCK_SAMPLES, high))
