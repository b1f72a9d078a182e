"""An exchange between ranks that are all on one Linux machine, on Unix sockets.

Gloo passes each exchange through two threads of its own, and wants it packed into one tensor of a
known size. Here the calling thread sends the pieces as they lie.
"""

import contextlib
import os
import secrets
import select
import socket
import struct
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rowmill.distributed.buffers import empty_bytes
from rowmill.distributed.collective import POLLING, Pieces

_HEAD = struct.Struct("qq")  # the tag, and the size of the message
_BUFFER_BYTES = 1 << 20  # that a socket is asked to hold; the system may grant less
_MOST_PIECES = 512  # in one system call
_NOTHING = np.empty(0, np.uint8)


class _Transfer:
    """One message to a rank, and one from it."""

    def __init__(self, link: socket.socket, tag: int, message: Pieces) -> None:
        self.link, self.size = link, sum(map(len, message))
        self.unsent: list[Any] = [_HEAD.pack(tag, self.size), *message]
        self._head = bytearray(_HEAD.size)
        self.unread: Any = memoryview(self._head)
        self.tag, self.body = -1, _NOTHING

    def advance(self) -> bool:
        """Send and receive what can be without waiting. Returns whether that was anything."""
        sent = read = 0
        if self.unsent:
            try:
                sent = left = self.link.sendmsg(self.unsent[:_MOST_PIECES], (), socket.MSG_NOSIGNAL)
            except BlockingIOError:
                left = 0
            while self.unsent and left >= len(self.unsent[0]):
                left -= len(self.unsent.pop(0))
            if left:
                self.unsent[0] = self.unsent[0][left:]
        if len(self.unread):
            try:
                read = self.link.recv_into(self.unread)
            except BlockingIOError:
                return sent > 0
            if not read:
                raise ConnectionResetError("Connection closed by peer")
            self.unread = self.unread[read:]
            if self.tag < 0 and not len(self.unread):
                self.tag, size = _HEAD.unpack(self._head)
                self.unread = self.body = empty_bytes(size)
        return sent + read > 0

    def awaited(self) -> int:
        return select.POLLOUT * bool(self.unsent) | select.POLLIN * bool(len(self.unread))


class SocketLinks:
    """As `CollectiveLinks`. `timeout` is in seconds."""

    def __init__(self, links: Mapping[int, socket.socket], timeout: float) -> None:
        self._links, self._timeout, self.bytes_sent = links, timeout, 0
        for link in links.values():
            link.setblocking(False)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
            weakref.finalize(self, link.close)

    def swap(self, tag: int, messages: Sequence[Pieces]) -> tuple[Sequence[int], list[np.ndarray]]:
        transfers = {r: _Transfer(link, tag, messages[r]) for r, link in self._links.items()}
        try:
            self._finish(list(transfers.values()))
        except BaseException as error:
            # Half a message cannot be taken back, so this and every later exchange fails for all.
            for link in self._links.values():
                with contextlib.suppress(OSError):
                    link.shutdown(socket.SHUT_RDWR)
            if isinstance(error, ConnectionError):
                raise RuntimeError(f"a rank has ended or was interrupted: {error}") from None
            raise
        tags, bodies = [tag] * len(messages), [_NOTHING] * len(messages)
        for rank, transfer in transfers.items():
            tags[rank], bodies[rank] = transfer.tag, transfer.body
            self.bytes_sent += _HEAD.size + transfer.size
        return tags, bodies

    def _finish(self, transfers: list[_Transfer]) -> None:
        moved_at = time.perf_counter()
        while transfers:
            if sum([transfer.advance() for transfer in transfers]):
                transfers, moved_at = (
                    [own for own in transfers if own.awaited()],
                    time.perf_counter(),
                )
            elif time.perf_counter() < moved_at + POLLING:
                os.sched_yield()
            else:
                waiting = select.poll()
                for transfer in transfers:
                    waiting.register(transfer.link, transfer.awaited())
                if not waiting.poll(min(1000 * self._timeout, 2**31 - 1)):
                    raise RuntimeError(f"Timed out: a rank has been silent for {self._timeout:g} s")


def connect(rank: int, gather: Callable[[Any], list[Any]], timeout: float) -> SocketLinks | None:
    """Links between all ranks, or for all None. `gather` gives every rank's value.

    A socket's name is in no folder, and leads nowhere from another machine. Other programs can see
    it, so a rank must also know the listener's secret.
    """
    name, secret = f"\0rowmill-{secrets.token_hex(16)}", secrets.token_hex(16)
    links: dict[int, socket.socket] = {}
    with contextlib.ExitStack() as listening, contextlib.ExitStack() as opened:
        address = None
        if sys.platform == "linux" and os.environ.get("ROWMILL_GLOO", "") in ("", "0"):
            with contextlib.suppress(OSError):
                listener = listening.enter_context(socket.socket(socket.AF_UNIX))
                listener.setblocking(False)
                listener.bind(name)
                listener.listen(socket.SOMAXCONN)
                address = name, secret
        if not all(addresses := gather(address)):
            return None
        with contextlib.suppress(OSError):
            for other, (place, password) in enumerate(addresses[:rank]):
                link = opened.enter_context(socket.socket(socket.AF_UNIX))
                link.setblocking(False)
                link.connect(place)
                link.sendall(f"{password} {rank}".encode())
                links[other] = link
        if not all(gather(len(links) == rank)):
            return None
        # Every later rank is in the listener's queue by now, with its greeting.
        greetings = {f"{secret} {other}".encode(): other for other in range(len(addresses))}
        with contextlib.suppress(OSError):
            while len(links) < len(addresses) - 1:
                link = opened.enter_context(listener.accept()[0])
                with contextlib.suppress(OSError, KeyError):
                    links[greetings[link.recv(64, socket.MSG_DONTWAIT)]] = link
                if link not in links.values():
                    link.close()
        if not all(gather(len(links) == len(addresses) - 1)):
            return None
        opened.pop_all()
    return SocketLinks(links, timeout)
