"""The forward kernel for bags of exactly one id. It checks and notes what `lookup` does.

Such a lookup is mostly the writing of its output, which is quickest sample by sample, while ids
and entries lie feature by feature. So it works in patches: one pass checks a patch's ids and
prefetches their rows, and a second copies those rows out.
"""

from rowmill.kernels.jit.code import (
    F32,
    F64,
    I64,
    INDEX_TYPES,
    Array,
    Value,
    Variable,
    as_value,
    local_array,
    loop,
    maximum,
    minimum,
    prefetch,
    select,
    when,
)
from rowmill.kernels.jit.launch import Task
from rowmill.kernels.tables.lookup import (
    NO_ENTRY,
    LookupArguments,
    LookupVariant,
    feature_at,
    padding_and_absent,
    row_scaling,
)
from rowmill.kernels.tables.rows import RowFormat

_NO_ROW = -1
_PATCH_BYTES = 128 << 10  # of rows, which must stay in the cache from one pass to the next


class _Patch:
    """These are some samples of some features."""

    def __init__(self, variant: LookupVariant, task: Task, arguments: LookupArguments) -> None:
        self.variant, self.task, self.arguments = variant, task, arguments
        self.size = max(64, min(2048, _PATCH_BYTES // variant.rows.leading_bytes))
        self.rows = local_array(I64, self.size)
        self.table = Array(arguments.weight, stride=arguments.row_stride)
        self.stamps = Array(arguments.stamps, F64)
        self.width = variant.rows.width(arguments.width)

    def list_rows(self, slots: tuple[Value, Value], samples: tuple[Value, Value]) -> None:
        variant, arguments, batch = self.variant, self.arguments, self.arguments.batch
        across, ahead = slots[1] - slots[0], samples[1] - samples[0]
        offsets = Array(arguments.offsets, INDEX_TYPES[variant.id_size])
        with loop(*slots) as slot:
            feature = feature_at(arguments.features, slot)
            address = arguments.ids + feature.position * arguments.feature_shift
            ids = Array(address, INDEX_TYPES[variant.id_size], arguments.id_stride)
            first, place = feature.position * batch, Variable(slot - slots[0])
            if variant.has_offsets:
                end = minimum(first + samples[1], arguments.offset_count - 1)
                self.task.fail_if(offsets[end] != end)
            with loop(*samples) as sample:
                position = first + sample
                prefetch(ids.at(position + ahead))
                if variant.has_offsets:
                    prefetch(offsets.at(position + ahead))
                    self.task.fail_if(offsets[position] != position)
                given = ids[position]
                row = given + feature.base
                entry, bad = (row << 32) | (slot * batch + sample), given.outside(feature.rows)
                if variant.skips:
                    padding, skipped = padding_and_absent(feature, given)
                    entry = select(padding | skipped, NO_ENTRY, entry)
                    skipped = skipped if variant.reads_padding else skipped | padding
                    row, bad = select(skipped, _NO_ROW, row), bad & ~skipped
                self.task.fail_if(bad)
                if variant.saves_entries:
                    prefetch(Array(arguments.entries).at(position + ahead), write=True)
                    Array(arguments.entries)[position] = entry
                prefetch(self.table.at(row), variant.rows.leading_bytes)
                if variant.decays:
                    prefetch(self.stamps.at(row))
                self.rows[place.value] = row
                place.value += across
            if variant.saves_entries:
                with when(feature.mean != 0):
                    with loop(*samples) as sample:
                        Array(arguments.factors, F32)[first + sample] = 1
                with when(samples[0] == 0):
                    bounds = Array(arguments.bounds)
                    bounds[feature.position], bounds[feature.position + 1] = first, first + batch

    def copy_rows(self, slots: tuple[Value, Value], samples: tuple[Value, Value]) -> None:
        variant, arguments, rows = self.variant, self.arguments, self.variant.rows
        output = RowFormat("float32", 0) if rows.quantised else rows
        soon = (as_value(self.size // 16) // (slots[1] - slots[0]) + 1) * arguments.out_stride
        place = Variable(0)
        with loop(*samples) as sample:
            with loop(*slots) as slot:
                feature = feature_at(arguments.features, slot)
                row = self.rows[place.value]
                place.value += 1
                out = arguments.out + sample * arguments.out_stride
                out += feature.column * (output.bits // 8)
                prefetch(out + soon, rows.unrolled * output.bits // 8 or 1, write=True)
                found = row != _NO_ROW
                row = maximum(row, 0) if variant.skips else row
                position = feature.position * arguments.batch + sample
                address = self.table.at(row)
                scale, bias = row_scaling(variant, arguments, position, self.stamps, row, address)
                for tile in rows.tiles(self.width):
                    value = rows.load(address, tile) * scale + bias
                    output.store(out, tile, select(found, value, 0) if variant.skips else value)


def gather(variant: LookupVariant, task: Task, arguments: LookupArguments) -> None:
    patch, feature_count = _Patch(variant, task, arguments), arguments.feature_count
    low, high = task.share(arguments.batch)
    across = minimum(feature_count, min(64, patch.size // 8))
    down = (as_value(patch.size) // across) & -8
    with loop(low, high, down) as sample:
        with loop(0, feature_count, across) as slot:
            slots = slot, minimum(slot + across, feature_count)
            samples = sample, minimum(sample + down, high)
            patch.list_rows(slots, samples)
            patch.copy_rows(slots, samples)
