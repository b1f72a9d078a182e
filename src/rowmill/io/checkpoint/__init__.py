"""Checkpoints: a folder of safetensors files and a manifest. docs/formats.md defines them.

`model`, `decay`, `optimizer` and `values` turn objects into JSON and named ranges of rows, and
back. `writer`, `reader` and `mapping` move those rows; `manifest` and `folder` commit them.
`layout`, `names` and `shares` find a model's entries, and `rows` reads each rank's part of them.
"""

from rowmill.io.checkpoint.loading import load
from rowmill.io.checkpoint.saving import save

__all__ = ["load", "save"]
