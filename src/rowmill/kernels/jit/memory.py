"""Aligned memory on huge pages, and a pool of it for the buffers of a step."""

import contextlib
import ctypes
import functools
import mmap
import sys
from collections import deque

import numpy as np

HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25

# What the pool keeps of each size between steps. Anything beyond goes back to the system.
_KEPT_BYTES = 128 << 20
_KEPT_BLOCKS = 64

_NO_BYTES = ctypes.c_char * 0


def array_address(array: np.ndarray) -> int:
    """Return `array.ctypes.data`, but quicker. The array must be contiguous and writable."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array))  # type: ignore[arg-type]


def can_become_executable() -> bool:
    """Return whether memory that was written may then be run.

    LLVM does not check, and would crash.
    """
    if sys.platform == "win32":
        return True
    with mmap.mmap(-1, mmap.PAGESIZE, access=mmap.ACCESS_COPY) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        access = mmap.PROT_READ | mmap.PROT_EXEC
        return ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(len(page)), access) == 0


def _is_mapped_file(address: int) -> bool:
    """Each line of Linux's list has a range of addresses, and as its fifth field an inode or 0."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        for line in mappings:
            fields = line.split(maxsplit=5)
            if address < int(fields[0].partition(b"-")[2], 16):
                return fields[4] != b"0"
    return False


def use_huge_pages(address: int, size: int, populated: bool = False) -> None:
    """Ask Linux to back a range with huge pages; its contents stay as they are.

    Random rows of a large table otherwise miss the TLB on nearly every access. Pages that are
    already `populated` are merged at once where the system can, else in the background. A mapped
    file is left alone, since merging would read all of it.
    """
    begin, end = -(-address // HUGE_PAGE) * HUGE_PAGE, (address + size) // HUGE_PAGE * HUGE_PAGE
    if sys.platform == "linux" and begin < end and not (populated and _is_mapped_file(begin)):
        for advice in (_MADV_HUGEPAGE, _MADV_COLLAPSE) if populated else (_MADV_HUGEPAGE,):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(begin), ctypes.c_size_t(end - begin), advice)


def return_freed_memory() -> None:
    """Give back what glibc keeps in the heaps of ended threads, where no later stage reuses it."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def zeros(size: int) -> np.ndarray:
    """Return bytes that start on a cache line.

    Large ranges take up memory only once they are used.
    """
    if size < 1 << 16:
        alignment = 64
        block = np.zeros(size + alignment, np.uint8)
    else:
        alignment = HUGE_PAGE if size >= HUGE_PAGE else 64
        mapping = mmap.mmap(-1, size + alignment, access=mmap.ACCESS_COPY)
        block = np.frombuffer(mapping, np.uint8)
    start = -block.ctypes.data % alignment
    use_huge_pages(block.ctypes.data + start, size)
    return block[start : start + size]


class Scratch:
    """These are uninitialised bytes that go back to a pool when dropped.

    Fresh memory costs a page fault for every page, which is more than the kernels spend on it.
    """

    __slots__ = ("__del__", "address", "block")
    _pool: tuple[deque[tuple[np.ndarray, int]], ...] = tuple(
        deque(maxlen=min(_KEPT_BLOCKS, _KEPT_BYTES >> bits)) for bits in range(64)
    )

    def __init__(self, size: int) -> None:
        bits = (size | 4095).bit_length()
        free = self._pool[bits]
        try:
            self.block, self.address = taken = free.pop()
        except IndexError:
            block = zeros(1 << bits)
            self.block, self.address = taken = block, block.ctypes.data
        # Not a method: Python would discard a Ctrl-C that came while one ran.
        self.__del__ = functools.partial(free.append, taken)


class _BorrowedBytes:
    """This is an array's base, which returns the memory once the last view of it has gone."""

    def __init__(self, size: int) -> None:
        self._scratch = Scratch(size)
        self.__array_interface__ = self._scratch.block[:size].__array_interface__


def pooled_bytes(size: int) -> np.ndarray:
    """Return uninitialised bytes that go back to the pool with the last array or tensor on them."""
    return np.asarray(_BorrowedBytes(size))
