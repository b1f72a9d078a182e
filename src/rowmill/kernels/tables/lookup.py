"""The forward kernel for any bags: check ids, pool rows, and note what the backward pass will need.

What it notes is one *entry* for each id: the row in the upper 32 bits, and in the lower 32 the
*source*, which numbers the bags of this stack feature by feature.
"""

from typing import Any, NamedTuple

from rowmill.kernels.jit.code import (
    F32,
    F64,
    I32,
    INDEX_TYPES,
    LINE,
    Array,
    Operand,
    Value,
    Variable,
    as_value,
    either,
    loop,
    maximum,
    minimum,
    prefetch,
    record,
    repeat,
    select,
    vector,
    when,
)
from rowmill.kernels.jit.launch import Task
from rowmill.kernels.tables.rows import RowFormat, Tile

MAX_ENTRIES = 2**31 - 1  # ids or bags in one lookup
MAX_ROWS = 2**32 - 1
SOURCE_MASK = 2**32 - 1
NO_ENTRY = -1  # for an id that gets no gradient
ABSENT = -1  # the id that stands for a row of zeros, in features that allow it


class FeatureRecord(NamedTuple):
    """This is one feature of a stack, as int64 fields in memory."""

    position: Any  # among all features of the input
    base: Any  # its table's first row in the stack
    rows: Any
    column: Any  # where its output starts
    mean: Any
    has_padding: Any
    padding: Any
    has_absent: Any


def feature_at(features: Value, slot: Value) -> FeatureRecord:
    return FeatureRecord(*record(features, slot, len(FeatureRecord._fields)))


class LookupVariant(NamedTuple):
    rows: RowFormat
    id_size: int
    has_offsets: bool  # of the same size; otherwise all bags have one length
    weighted: bool
    maximum: bool
    skips: bool  # some feature has a padding id, or allows ABSENT
    reads_padding: bool  # the padding row is returned, but gets no gradient
    decays: bool
    saves_entries: bool


class LookupArguments(NamedTuple):
    """These are the run-time arguments of the forward kernels."""

    # What is the same from call to call. Strides are in bytes, and feature f's id at position p is
    # at `ids + f * feature_shift + p * id_stride`.
    features: Value
    feature_count: Value
    width: Value
    row_stride: Value
    id_stride: Value
    feature_shift: Value
    offset_count: Value  # without offsets: the length of a bag
    batch: Value
    bags: Value
    out_stride: Value
    # The stack, the input and the output.
    weight: Value
    stamps: Value
    product: Value
    ids: Value
    id_count: Value
    offsets: Value
    sample_weights: Value
    out: Value
    # For the backward pass: each id's entry, where each feature's ids begin, 1 / length of mean
    # bags, and under max pooling the position of each column's winner.
    entries: Value
    bounds: Value
    factors: Value
    winners: Value


def padding_and_absent(feature: FeatureRecord, given: Value) -> tuple[Value, Value]:
    """Return whether an id is one of those that get no gradient."""
    padding = (given == feature.padding) & (feature.has_padding != 0)
    return padding, (given == ABSENT) & (feature.has_absent != 0)


def row_scaling(
    variant: LookupVariant,
    arguments: LookupArguments,
    position: Value,
    stamps: Array,
    row: Value,
    address: Value,
) -> tuple[Value, Value]:
    """Return the scale and bias that turn the row at `address` into an id's part of its bag."""
    scale, bias = as_value(1, F32), as_value(-0.0, F32)
    if variant.weighted:
        scale = Array(arguments.sample_weights, F32)[position]
    if variant.decays:
        scale *= (arguments.product.view(F64) / stamps[row]).to(F32)
    if variant.rows.quantised:
        width = variant.rows.width(arguments.width)
        own_scale, own_bias = variant.rows.scale_and_bias(address, width)
        scale, bias = scale * own_scale, scale * own_bias
    return scale, bias


class BagInput:
    """These are the ids and offsets of one call. Positions count through all features."""

    def __init__(self, variant: LookupVariant, task: Task, arguments: LookupArguments) -> None:
        self._variant, self.task = variant, task
        self.batch, self.id_count = arguments.batch, arguments.id_count
        self._arguments = arguments

    def start(self, bag: Value) -> Value:
        """Return the first position of a bag, not yet checked."""
        if not self._variant.has_offsets:
            return bag * self._arguments.offset_count
        offsets = Array(self._arguments.offsets, INDEX_TYPES[self._variant.id_size])
        count = self._arguments.offset_count
        return select(bag < count, offsets[minimum(bag, count - 1)], self.id_count)

    def ids(self, feature: FeatureRecord) -> Array:
        arguments = self._arguments
        address = arguments.ids + feature.position * arguments.feature_shift
        return Array(address, INDEX_TYPES[self._variant.id_size], arguments.id_stride)

    def cost(self, feature: FeatureRecord, samples: Value) -> Value:
        """Return the work in a feature's first `samples` bags: one for each bag and one for each
        id.
        """
        first = feature.position * self.batch
        ids = self.start(first + samples) - self.start(first)
        self.task.fail_if(ids.outside(self.id_count + 1))
        return ids + samples

    def samples_within(self, feature: FeatureRecord, budget: Value) -> Value:
        """Return the fewest of a feature's bags that cost at least `budget`, or all of them."""
        low = Variable(select(budget >= self.cost(feature, self.batch), self.batch, 0))
        high = Variable(select(budget <= 0, 0, self.batch))
        with repeat(lambda: low.value < high.value):
            middle = (low.value + high.value) >> 1
            enough = self.cost(feature, middle) >= budget
            low.value = select(enough, low.value, middle + 1)
            high.value = select(enough, middle, high.value)
        return low.value


class _Sum:
    """This adds up one block of a bag's rows."""

    def __init__(self, block: list[Tile]) -> None:
        self._totals = [Variable(tile.zeros()) for tile in block]
        self._bias = Variable(-0.0, F32)  # of quantised rows: the same for every column

    def add(self, codes: list[Value], scale: Operand, bias: Operand, position: Value) -> None:
        self._bias.value += bias
        for total, code in zip(self._totals, codes, strict=True):
            total.value += code * scale

    def values(self) -> list[Value]:
        return [total.value + self._bias.value for total in self._totals]


class _Maximum:
    """This keeps each column's largest value and its position. NaN wins, as do earlier ties."""

    def __init__(self, block: list[Tile]) -> None:
        self._best = [Variable(tile.zeros()) for tile in block]
        self.winners = [Variable(-1, vector(I32, tile.lanes)) for tile in block]

    def add(self, codes: list[Value], scale: Operand, bias: Operand, position: Value) -> None:
        for best, winner, code in zip(self._best, self.winners, codes, strict=True):
            value = code * scale + bias
            wins = (winner.value < 0) | (~(value <= best.value) & (best.value == best.value))
            best.value = select(wins, value, best.value)
            winner.value = select(wins, position.to(I32), winner.value)

    def values(self) -> list[Value]:
        return [best.value for best in self._best]


class BagRun:
    """This pools consecutive bags of one feature."""

    def __init__(
        self,
        variant: LookupVariant,
        given: BagInput,
        arguments: LookupArguments,
        feature: FeatureRecord,
        slot: Value,
    ) -> None:
        self.variant, self.given, self.feature = variant, given, feature
        self.arguments = arguments
        self.ids = given.ids(feature)
        self.width = variant.rows.width(arguments.width)
        self.first_bag, self.first_source = feature.position * given.batch, slot * given.batch
        stride = arguments.row_stride
        self.table = Array(arguments.weight + feature.base * stride, stride=stride)
        self.stamps = Array(arguments.stamps + feature.base * 8, F64)
        self.output = RowFormat("float32", 0) if variant.rows.quantised else variant.rows
        address = arguments.out + feature.column * (self.output.bits // 8)
        self.out = Array(address, stride=arguments.out_stride)

    def pool(self, low: Value, high: Value) -> None:
        given, task = self.given, self.given.task
        begin, end = given.start(self.first_bag + low), given.start(self.first_bag + high)
        task.fail_if(end.outside(given.id_count + 1) | begin.outside(end + 1))
        task.fail_if((self.first_bag + low == 0) & (begin != 0))
        task.fail_if((self.first_bag + high == self.arguments.bags) & (end != given.id_count))
        if self.variant.saves_entries:
            bounds = Array(self.arguments.bounds)
            with when(low == 0):
                bounds[self.feature.position] = begin
            with when(high == given.batch):
                bounds[self.feature.position + 1] = end

        self.last = end - 1
        if self.variant.rows.unrolled:
            (block,) = self.variant.rows.blocks(self.width)
            with loop(begin, minimum(begin + self._lookahead(block), end)) as position:
                self._prefetch(position, block)
        cursor = Variable(begin)
        with loop(low, high) as sample:
            first, stop = cursor.value, given.start(self.first_bag + sample + 1)
            if self.variant.has_offsets:
                task.fail_if((stop < first) | (stop > end))
            for block in self.variant.rows.blocks(self.width):
                self._pool_bag(sample, first, stop, block)
            cursor.value = stop

    def _lookahead(self, block: list[Tile]) -> int:
        """Return how many ids ahead to prefetch: enough lines in flight to cover the wait for
        memory.
        """
        _, size = self.variant.rows.span(self.table.address, block)
        return max(4, min(96, 256 * LINE // size))

    def _staggered(self, block: list[Tile]) -> list[tuple[int, list[Tile]]]:
        """Return what to prefetch of the ids ahead.

        A wide row's misses, all at once, would fill the processor's queue, so each piece of it is
        asked for at another distance.
        """
        if self.variant.rows.span(self.table.address, block)[1] <= 8 * LINE:
            return [(self._lookahead(block), block)]
        size = 2 * 32 // self.variant.rows.bits  # tiles in two cache lines
        pieces = [block[first : first + size] for first in range(0, len(block), size)]
        return [(6 + len(pieces) - number, piece) for number, piece in enumerate(pieces)]

    def _prefetch(self, position: Value, block: list[Tile]) -> None:
        row = self.ids[position]
        prefetch(*self.variant.rows.span(self.table.at(row), block))
        if self.variant.decays:
            prefetch(self.stamps.at(row))

    def _pool_bag(self, sample: Value, first: Value, stop: Value, block: list[Tile]) -> None:
        variant, source = self.variant, self.first_source + sample
        pool = _Maximum(block) if variant.maximum else _Sum(block)
        length = Variable(stop - first)
        prefetch(*self.output.span(self.out.at(sample + 8), block), write=True)
        with loop(first, stop) as position:
            for ahead, piece in self._staggered(block):
                self._prefetch(minimum(position + ahead, self.last), piece)
            row = self.ids[position]
            entry = Variable(((row + self.feature.base) << 32) | source)
            if variant.skips:
                padding, skipped = padding_and_absent(self.feature, row)
                entry.value = select(padding | skipped, NO_ENTRY, entry.value)
                if not variant.reads_padding:
                    length.value = select(padding, length.value - 1, length.value)
                    skipped |= padding
                with when(~skipped):
                    self._add_row(pool, row, position, block)
            else:
                self._add_row(pool, row, position, block)
            if variant.saves_entries:
                Array(self.arguments.entries)[position] = entry.value

        with either(self.feature.mean != 0) as (mean, plain):
            with mean:
                divisor = maximum(length.value, 1).to(F32)
                self._write(sample, block, [value * (1 / divisor) for value in pool.values()])
                if variant.saves_entries:
                    Array(self.arguments.factors, F32)[self.first_bag + sample] = 1 / divisor
            with plain:
                self._write(sample, block, pool.values())
        if isinstance(pool, _Maximum) and variant.saves_entries:
            for tile, winner in zip(block, pool.winners, strict=True):
                tile.store(self.arguments.winners + source * self.width * 4, winner.value)

    def _add_row(
        self, pool: _Sum | _Maximum, row: Value, position: Value, block: list[Tile]
    ) -> None:
        variant, address = self.variant, self.table.at(row)
        self.given.task.fail_if(row.outside(self.feature.rows))
        scale, bias = row_scaling(variant, self.arguments, position, self.stamps, row, address)
        pool.add([variant.rows.load(address, tile) for tile in block], scale, bias, position)

    def _write(self, sample: Value, block: list[Tile], values: list[Value]) -> None:
        for tile, value in zip(block, values, strict=True):
            self.output.store(self.out.at(sample), tile, value)


def pool(variant: LookupVariant, task: Task, arguments: LookupArguments) -> None:
    features, feature_count, batch = arguments.features, arguments.feature_count, arguments.batch
    given = BagInput(variant, task, arguments)

    # Outputs narrower than a cache line share lines, so there each task takes whole samples.
    if 0 < variant.rows.unrolled * max(variant.rows.bits, 16) < LINE * 8:
        low, high = task.share(batch)
        with when(low < high):
            with loop(0, feature_count) as slot:
                BagRun(variant, given, arguments, feature_at(features, slot), slot).pool(low, high)
        return

    total = Variable(0)
    with loop(0, feature_count) as slot:
        total.value += given.cost(feature_at(features, slot), batch)
    begin, end = task.share(total.value)
    passed = Variable(0)
    with loop(0, feature_count) as slot:
        feature = feature_at(features, slot)
        low = given.samples_within(feature, begin - passed.value)
        high = given.samples_within(feature, end - passed.value)
        passed.value += given.cost(feature, batch)
        with when(low < high):
            BagRun(variant, given, arguments, feature, slot).pool(low, high)
