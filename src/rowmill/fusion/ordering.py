"""Keeping the order of the recorded calls where it matters, and dropping the needless ones.

A call that overwrites a fresh tensor, of which no other view is read later, is as good as one that
makes a new tensor. Torch makes any other write as it is written, between the calls that read there.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import torch

from rowmill.fusion.calls import RecordedCall, Traced, origins


def exposed_memory(calls: Sequence[RecordedCall], returned: Sequence[Traced]) -> set[Hashable]:
    """Return the memory that the caller can reach in a second way, besides through one result."""
    counts = Counter(value.memory for value in set(returned))
    given = [*returned, *(operand for call in calls for operand in call.operands)]
    lasting = {value.memory for value in given if value.call is None and not value.constant}
    return lasting | {memory for memory, count in counts.items() if count > 1}


def _is_plain_write(call: RecordedCall, operand: Traced) -> bool:
    is_seen_by_autograd = call.grad_enabled or not operand.requires_grad
    return call.in_place and operand.memory == call.operands[0].memory and is_seen_by_autograd


def _order_users(users: Sequence[RecordedCall], memory: Hashable, is_stale: bool) -> None:
    """Keep each call that touches some memory between the writes before and after it."""
    writes = [call for call in users if any(own.memory == memory for own in call.written)]
    # The kernels can update running statistics that nothing else looks at.
    are_statistics = len(writes) == len(users) and all(own.name == "batch_norm" for own in users)
    last_write, readers = list[RecordedCall](), list[RecordedCall]()
    for call in users:
        is_before_write = last_write != writes[-1:]
        call.after += last_write
        if call in writes:
            call.after += readers
            call.has_effect = True
            call.is_ordered |= not are_statistics
            last_write, readers = [call], []
            continue
        readers.append(call)
        gives_floats = any(own.dtype == torch.float32 for own in call.results)
        # A view must be a true one, and what may be ids must not be moved to a joined lookup.
        if call.is_view or call.is_lookup or not gives_floats:
            call.is_ordered |= is_before_write or is_stale
    for value in (own for call in users for own in call.operands if own.memory == memory):
        if value.call is not None and not value.example.is_contiguous():
            value.call.is_ordered = True  # its strides decide which later calls give views


def order_writes(
    calls: Sequence[RecordedCall], exposed: set[Hashable], stale: set[Hashable]
) -> set[Hashable]:
    """Order the calls around each write to `exposed` or `stale` memory, and each unusual write.

    Return the memory that those writes overwrite.
    """
    users, overwritten = defaultdict[Hashable, list[RecordedCall]](list), set[Hashable]()
    for call in calls:
        if call.name != "size":
            for memory in {operand.memory for operand in call.operands}:
                users[memory].append(call)
        for operand in call.written:
            is_seen = operand.memory in exposed or operand.memory in stale
            if is_seen or not _is_plain_write(call, operand):
                overwritten.add(operand.memory)
    for memory in overwritten:
        _order_users(users[memory], memory, memory in stale)
    _forget_constants(calls, overwritten)
    return overwritten


def _forget_constants(calls: Sequence[RecordedCall], overwritten: set[Hashable]) -> None:
    """What is overwritten in torch must be made afresh in each call."""
    for call in calls:
        is_fixed = all(operand.constant for operand in call.operands)
        for result in call.results:
            if result.constant and (result.memory in overwritten or not is_fixed):
                result.constant, result.outside = False, None


def fold_constants(calls: Sequence[RecordedCall], returned: Sequence[Traced]) -> list[RecordedCall]:
    """Return the calls that do not just make constants. The caller may overwrite what it gets."""
    written = {operand.memory for call in calls for operand in call.written}
    _forget_constants(calls, {value.memory for value in returned} - written)
    kept = []
    for call in calls:
        if call.results and all(result.constant for result in call.results):
            for result in call.results:
                result.call = None
        else:
            kept.append(call)
    return kept


def order_tables(calls: Sequence[RecordedCall]) -> None:
    """Keep all that touches tables in its order, for lookups may write rows or meet other ranks."""
    previous: list[RecordedCall] = []
    for call in calls:
        reads_weight = not call.is_lookup and any(operand.is_table for operand in call.operands)
        call.is_ordered |= reads_weight
        if call.is_lookup or reads_weight:
            call.after += previous
            previous = [call]


def live_calls(calls: Sequence[RecordedCall], wanted: Sequence[Traced]) -> list[RecordedCall]:
    """Return the calls that have an effect, draw random numbers or lead to a wanted value."""
    effects = {
        call
        for call in calls
        if call.has_effect or call.is_lookup or any(result.drawn for result in call.results)
    }
    needed = origins([*wanted, *(operand for call in effects for operand in call.operands)])
    live = [call for call in calls if call in effects or not needed.isdisjoint(call.results)]
    alive = set(live)
    for call in live:
        call.after = [earlier for earlier in call.after if earlier in alive]
    return live
