"""Encoding one record with the kernels, for a model without bags and texts."""

import functools
import math
from array import array

import numpy as np
import torch

from rowmill.fusion.prepared import PinnedCall
from rowmill.kernels.encoding import ranks
from rowmill.kernels.jit import launch
from rowmill.kernels.jit.launch import address_of
from rowmill.kernels.records.encode import ColumnPlan, Handling, RecordJob, encode_record
from rowmill.kernels.records.pairs import PairPlan, find_pairs
from rowmill.ops import backend
from rowmill.recipes.data.features.numbering import Numbering
from rowmill.recipes.data.features.numeric import NumberEncoder
from rowmill.recipes.data.limits import MAX_VALUE_BYTES
from rowmill.recipes.tasks.records.encoder import Record, RecordEncoder

GROUP_RECORDS = 16  # which fill the fused kernels' tile


class RecordPlan:
    """What the kernels need to know of a schema. All threads share it."""

    def __init__(self, encoder: RecordEncoder, ranker: NumberEncoder) -> None:
        self.encoder, self.ranker = encoder, ranker
        self._latest: dict[int, tuple[str, int]] = {}
        columns = map(self._column, range(len(encoder.columns)))
        self.columns = array("q", [word for column in columns for word in column])
        self.pairs, self._pair_indexes = array("q"), list[Numbering]()
        for pair in encoder.schema.pairs:
            self._pair_indexes.append(index := Numbering())
            index.enter(pair.keys)
            self.pairs.extend(PairPlan(pair.first, pair.second, *index.location))

    @classmethod
    def of(cls, encoder: RecordEncoder) -> "RecordPlan | None":
        """Return None if the kernels cannot take these columns."""
        ranker, pools = (
            NumberEncoder(encoder.schema.numbers),
            any(c.is_pooled for c in encoder.columns),
        )
        if pools or not ranker.fits or not backend.kernels_allowed():
            return None
        return cls(encoder, ranker)

    def inputs(self, records: int) -> tuple[np.ndarray, np.ndarray]:
        """Return room for the model's arguments."""
        schema = self.encoder.schema
        widths = len(schema.numbers), len(schema.features) + len(schema.pairs)
        return np.zeros((records, widths[0]), np.float32), np.zeros((records, widths[1]), np.int32)

    def row(self, record: Record, position: int) -> int:
        """Encode a category that the kernels left. Such a text, like today's date, often recurs."""
        value, latest = record[self.encoder.columns[position].name], self._latest.get(position)
        if type(value) is not str:
            return self.encoder.rows(record, position)[0]
        if latest is None or latest[0] != value:
            latest = self._latest[position] = value, self.encoder.rows(record, position)[0]
        return latest[1]

    def _column(self, position: int) -> ColumnPlan:
        column, numbers = self.encoder.columns[position], self.encoder.schema.numbers
        if position < len(numbers):
            handling = Handling.NUMBER
            if not len(numbers[position].edges):
                handling = Handling.NOTHING
            elif column.rules.may_group_with_points:
                handling = Handling.TYPED_NUMBER
            return ColumnPlan(id(column.name), handling, slots=0, room=0)
        index = self.encoder.indexes[position]
        handling = Handling.KNOWN_TOKEN if column.caseless else Handling.ANY_TOKEN
        return ColumnPlan(id(column.name), handling, index.slots, index.room)


class Workspace:
    """The memory for one record on its way through the kernels. One thread has it at a time.

    `encode(record)` takes exactly a dict and fills `inputs`, or says how many columns it has left
    for `finish`.
    """

    def __init__(self, plan: RecordPlan, ranks_out: np.ndarray, ids_out: np.ndarray) -> None:
        self._plan, schema = plan, plan.encoder.schema
        count, numbers = len(schema.features), len(schema.numbers)
        self._ranks, self._ids = ranks_out, ids_out
        self.inputs = torch.from_numpy(self._ranks), torch.from_numpy(self._ids)
        self._numbers, self._work = array("d", [0] * count), array("q", [0] * 2 * count)
        self._left, ids = array("i", [0] * count), self._ids.ctypes.data
        self._launches = ranks.rank().prepare(
            1,
            values=address_of(self._numbers),
            columns=numbers,
            rows=1,
            scales=plan.ranker.scales.ctypes.data,
            ranks=self._ranks.ctypes.data,
            ids=ids,
            id_columns=count,
        )
        if schema.pairs:
            self._launches += find_pairs().prepare(
                1,
                plans=address_of(plan.pairs),
                count=len(schema.pairs),
                ids=ids,
                out=ids + 4 * count,
            )
        self._words = array("q", self._launches)
        job = RecordJob(
            columns=address_of(plan.columns),
            count=count,
            numbers=address_of(self._numbers),
            rows=ids,
            work=address_of(self._work),
            left=address_of(self._left),
            runner=launch.runner_address(),
            launches=address_of(self._words),
            size=len(self._launches),
            longest=MAX_VALUE_BYTES,
        )
        self._job = array("q", job)
        self.encode = functools.partial(encode_record(), address_of(self._job))
        self.call: PinnedCall | None = None  # of the model on `inputs`
        self.outputs = memoryview(b"").cast("f")  # a view of that call's

    def include(self, launches: launch.Launch) -> None:
        """Run these too whenever a record has been encoded, in the same native call."""
        self._launches += launches
        self._words = array("q", self._launches)
        job = RecordJob(*self._job)._replace(
            launches=address_of(self._words), size=len(self._launches)
        )
        self._job[:] = array("q", job)

    def finish(self, record: Record, left: int) -> None:
        """Encode the `left` columns in Python, and run what the kernel would have run next."""
        encoder, numbers = self._plan.encoder, self._plan.encoder.schema.numbers
        if (whole := encoder.completed(record)) is not record and not (left := self.encode(whole)):
            return
        for position in self._left[:left]:
            if position >= len(numbers):
                self._ids[0, position] = self._plan.row(whole, position)
            else:
                number = encoder.number(whole, position)
                self._numbers[position] = number if len(numbers[position].edges) else math.nan
        launch.run(self._launches)


class GroupWorkspace:
    """A `Workspace` for each row of `inputs`. A row that is not filled keeps its last record."""

    def __init__(self, plan: RecordPlan) -> None:
        arrays = plan.inputs(GROUP_RECORDS)
        self.inputs = tuple(map(torch.from_numpy, arrays))
        self.rows = [Workspace(plan, *(a[n : n + 1] for a in arrays)) for n in range(GROUP_RECORDS)]
        self.call: PinnedCall | None = None  # of the model on `inputs`
        self.outputs = np.empty(0)  # a view of that call's
