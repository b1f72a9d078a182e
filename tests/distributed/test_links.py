"""Messages between ranks, on sockets and on gloo."""

import socket
import sys
from unittest import mock

import numpy as np
import pytest

from rowmill.distributed import sockets
from rowmill.distributed.peers import Doing, Peers
from tests.distributed.support import place

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere all goes by gloo")


def message(turn, source, target):
    """From no part to more than a system call takes, and up to more than a socket holds."""
    rng = np.random.default_rng([turn // 3, source, target])
    count, longest = [(0, 1), (3, 40), (1500, 9), (2, 3_000_000)][rng.integers(4)]
    return [rng.integers(256, size=n, dtype=np.uint8) for n in rng.integers(longest, size=count)]


def talking(rank_on_gloo):
    rank, size = place()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROWMILL_GLOO", str(int(rank == rank_on_gloo)))
        peers = Peers()
    for turn in range(15):
        _, received = peers.exchange(Doing.STEPPING, [message(turn, rank, r) for r in range(size)])
        for source, own in enumerate(received):
            for part in message(turn, source, rank):
                assert np.array_equal(own.array(len(part), np.uint8), part)
    return type(peers.links).__name__


@pytest.mark.parametrize(("rank_on_gloo", "kind"), [(None, "SocketLinks"), (1, "CollectiveLinks")])
def test_messages_arrive_whole(on_ranks, rank_on_gloo, kind):
    assert on_ranks(3, talking, rank_on_gloo) == [kind] * 3


def out_of_reach():
    """The second rank cannot connect, as if it were on another machine."""
    with pytest.MonkeyPatch.context() as patch:
        if place()[0]:
            patch.setattr(socket.socket, "connect", mock.Mock(side_effect=ConnectionRefusedError))
        peers = Peers()
    return type(peers.links).__name__, peers.gather(Doing.STEPPING, place()[0])


def test_ranks_on_several_machines_use_gloo(on_ranks):
    assert on_ranks(2, out_of_reach) == [("CollectiveLinks", [0, 1])] * 2


def test_a_silent_rank_times_out_and_the_others_learn_of_it():
    near, far = socket.socketpair()
    first, second = sockets.SocketLinks({1: near}, 0.02), sockets.SocketLinks({0: far}, 60)
    with pytest.raises(RuntimeError, match="silent for"):
        first.swap(1, [(), ()])
    for links in (first, second):
        with pytest.raises(RuntimeError, match="a rank has ended or was interrupted"):
            links.swap(1, [(), ()])
