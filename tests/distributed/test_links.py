"""Messages between ranks."""

import numpy as np
import pytest

from rowmill.distributed.communicator import Communicator, Purpose
from tests.distributed.support import place


def message(turn, source, target):
    """A size lasts for three turns, so that messages both fit their frames and overflow them."""
    rng = np.random.default_rng([turn // 3, source, target])
    count, longest = [(0, 1), (3, 40), (1500, 9), (2, 3_000_000)][rng.integers(4)]
    return [rng.integers(256, size=n, dtype=np.uint8) for n in rng.integers(longest, size=count)]


def talking():
    (rank, size), communicator = place(), Communicator()
    for turn in range(15):
        _, received = communicator.exchange(
            Purpose.STEPPING, [message(turn, rank, r) for r in range(size)]
        )
        for source, own in enumerate(received):
            for part in message(turn, source, rank):
                assert np.array_equal(own.array(len(part), np.uint8), part)
    return communicator.gather(Purpose.STEPPING, rank)


@pytest.mark.parametrize("size", [2, 3])
def test_messages_arrive_whole(on_ranks, size):
    assert on_ranks(size, talking) == [list(range(size))] * size
