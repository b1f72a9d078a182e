"""The stock models. Each maps `(numbers, ids, offsets=None, weights=None)` to logits."""

from rowmill.recipes.models.base import Field
from rowmill.recipes.models.dcn import DCN
from rowmill.recipes.models.deepfm import DeepFM
from rowmill.recipes.models.dlrm import DLRM
from rowmill.recipes.models.linear import Linear

__all__ = ["DCN", "DLRM", "DeepFM", "Field", "Linear"]
