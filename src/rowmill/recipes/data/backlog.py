"""Objects that wait on disk for a later pass over them."""

import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Generic, TypeVar

Item = TypeVar("Item")

_LEAST_FILE_BYTES = 16 << 20
_GROWTH = 16  # A file takes up to this part of what came before it, so that there are few files.


class Backlog(Generic[Item]):
    """Items in nameless files, which vanish however the process ends.

    The last pass gives the space back file by file, for whatever the items are turned into.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._files = folder, list[IO[bytes]]()
        self._bytes = self._room = 0

    def close(self) -> None:
        for file in self._files:
            file.close()

    def append(self, item: Item) -> None:
        """Add an item. All come before the first pass."""
        if self._room <= 0:
            self._files.append(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
            self._room = max(self._bytes // _GROWTH, _LEAST_FILE_BYTES)
        before = (file := self._files[-1]).tell()
        pickle.dump(item, file, protocol=5)
        self._bytes += file.tell() - before
        self._room -= file.tell() - before

    def items(self, *, last: bool = False) -> Iterator[Item]:
        """Yield the items in their order. None is left after the `last` pass."""
        for file in self._files:
            end = file.seek(0, 2)
            file.seek(0)
            while file.tell() < end:
                yield pickle.load(file)
            if last:
                file.close()
