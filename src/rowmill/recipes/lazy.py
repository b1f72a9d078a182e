"""Loading torch late, since its import takes seconds.

Options are checked and training data is read without it. The modules on that path take `torch`
from here, and import what builds on torch inside the functions that need it. A test keeps it so.
"""

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

# An import holds the interpreter's lock, which a reader needs again after each native call.
_SWITCH_SECONDS = 1e-4


class _ImportsOnUse:
    def __getattr__(self, name: str) -> object:
        value = getattr(importlib.import_module("torch"), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import torch as torch
else:
    torch = _ImportsOnUse()


@contextlib.contextmanager
def importing_torch(later: Sequence[str] = ()) -> Iterator[None]:
    """Import torch, and then the `later` modules, on another thread meanwhile.

    The block must import none of those, or of their submodules.
    """
    if "torch" in sys.modules:
        yield
        return
    names = ["torch", *later]
    thread = threading.Thread(target=_import, args=[names], name="rowmill-import")
    thread.start()
    try:
        yield
    finally:
        del names[1:]  # Neither an error nor the next stage waits for those.
        thread.join()


def _import(names: Sequence[str]) -> None:
    before = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        for name in names:
            importlib.import_module(name)
    finally:
        sys.setswitchinterval(before)
