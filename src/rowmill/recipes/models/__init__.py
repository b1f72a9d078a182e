"""The stock models. Each maps `(numbers, ids, offsets=None, weights=None)` to logits.

They load on first use, so that a model folder can be read without torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rowmill.recipes.models.base import Field
    from rowmill.recipes.models.dcn import DCN
    from rowmill.recipes.models.deepfm import DeepFM
    from rowmill.recipes.models.dlrm import DLRM
    from rowmill.recipes.models.linear import Linear

__all__ = ["DCN", "DLRM", "DeepFM", "Field", "Linear"]


def __getattr__(name: str) -> type:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "base" if name == "Field" else name.lower()
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)
