"""Loading torch late, since its import takes seconds.

Options are checked and training data is read without it. The modules on that path take `torch`
from here, and import what builds on torch inside the functions that need it. A test keeps it so.
"""

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterator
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
def importing_torch() -> Iterator[None]:
    """Import torch on another thread meanwhile. The block must import none of its submodules."""
    if "torch" in sys.modules:
        yield
        return
    thread = threading.Thread(target=_import_torch, name="rowmill-import")
    thread.start()
    try:
        yield
    finally:
        thread.join()


def _import_torch() -> None:
    before = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        importlib.import_module("torch")
    finally:
        sys.setswitchinterval(before)
