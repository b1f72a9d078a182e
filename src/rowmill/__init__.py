"""Train and serve large embedding tables in PyTorch on CPUs.

The names in `__all__` are the public interface. They load on first use, so that the command line
can set up threads before torch is imported.
"""

import importlib
from typing import TYPE_CHECKING, Any

import rowmill.cpu.fork
import rowmill.migrations.pickles  # noqa: F401  (must be there before an old pickle is read)

if TYPE_CHECKING:
    from rowmill import optim as optim
    from rowmill.distributed import distribute as distribute
    from rowmill.fusion import explain as explain
    from rowmill.fusion import fuse as fuse
    from rowmill.io.checkpoint import load as load
    from rowmill.io.checkpoint import save as save
    from rowmill.io.vectors import read_vectors as read_vectors
    from rowmill.io.vectors import write_vectors as write_vectors
    from rowmill.nn.convert import convert as convert
    from rowmill.nn.embedding import Embedding as Embedding
    from rowmill.nn.embedding import EmbeddingBag as EmbeddingBag
    from rowmill.nn.keys import Keys as Keys
    from rowmill.nn.serving import precompile as precompile
    from rowmill.nn.serving import quantize as quantize
    from rowmill.nn.table import Table as Table
    from rowmill.nn.tables import Tables as Tables
    from rowmill.ops.softmax import sampled_softmax as sampled_softmax
    from rowmill.ops.unique import unique as unique
    from rowmill.ops.zero import reset_arrays as reset_arrays
    from rowmill.ops.zero import zero_grad as zero_grad
    from rowmill.recipes.serving.latency import latency as latency

__version__ = "0.3.0"

_HOMES = {
    "Embedding": "rowmill.nn.embedding",
    "EmbeddingBag": "rowmill.nn.embedding",
    "Table": "rowmill.nn.table",
    "Tables": "rowmill.nn.tables",
    "Keys": "rowmill.nn.keys",
    "convert": "rowmill.nn.convert",
    "fuse": "rowmill.fusion",
    "explain": "rowmill.fusion",
    "quantize": "rowmill.nn.serving",
    "precompile": "rowmill.nn.serving",
    "distribute": "rowmill.distributed",
    "unique": "rowmill.ops.unique",
    "sampled_softmax": "rowmill.ops.softmax",
    "reset_arrays": "rowmill.ops.zero",
    "zero_grad": "rowmill.ops.zero",
    "latency": "rowmill.recipes.serving.latency",
    "optim": "rowmill.optim",
    "load": "rowmill.io.checkpoint",
    "save": "rowmill.io.checkpoint",
    "read_vectors": "rowmill.io.vectors",
    "write_vectors": "rowmill.io.vectors",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rowmill' has no attribute {name!r}")
    home = importlib.import_module(_HOMES[name])
    value = home if home.__name__ == f"rowmill.{name}" else getattr(home, name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])
