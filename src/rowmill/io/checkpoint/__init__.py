"""Checkpoints: a folder of safetensors files and a manifest. docs/files.md gives the format.

`model`, `optimizer` and `values` turn objects into JSON and named row ranges of tensors, and back.
`writer`, `reader` and `mapping` move those rows; `manifest` and `folder` make a save count.
"""

from rowmill.io.checkpoint.loading import load, read_extra
from rowmill.io.checkpoint.saving import save

__all__ = ["load", "read_extra", "save"]
