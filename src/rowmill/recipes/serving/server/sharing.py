"""One copy of the weights, which all workers map.

The model's own files serve less well. Writing over a mapped file, as `cp` does, would change the
answers or crash the workers. And an update stores its rows as patches, so each mapped page that
gets one becomes a process's own.
"""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import xxhash
from torch import nn

import rowmill as rm
from rowmill.io import disk
from rowmill.io.checkpoint import manifest
from rowmill.io.checkpoint.reader import Reader
from rowmill.recipes.models.folder.description import SavedModel, module_of

log = logging.getLogger("rowmill.serve")


def shared_module(saved: SavedModel, scratch: Path, *, mmap: bool) -> nn.Module:
    """Load a model from the shared copy, which the first worker to come writes.

    Args:
        saved: The version to load.
        scratch: A folder that all workers know. It keeps the latest copy.
        mmap: Map the model's own files instead, if they hold no patches.
    """
    with Reader(saved.weights) as reader:
        has_patches = len(reader.index.files) > 1
    if mmap and not has_patches:
        return module_of(saved, mmap=True)
    digest = xxhash.xxh3_64_hexdigest((saved.weights / manifest.NAME).read_bytes())
    copy = replace(saved, folder=scratch / f"copy-{saved.version}-{digest}")
    with disk.locked(scratch, wait=True):
        if not (copy.weights / manifest.NAME).exists():
            for earlier in scratch.glob("copy-*"):  # Those who map it keep its pages.
                shutil.rmtree(earlier)
            original = module_of(saved, mmap=True)
            try:
                copy.folder.mkdir()
                rm.save(copy.weights, original)
            except OSError as error:
                log.warning("each worker holds its own tables, for lack of a copy: %s", error)
                return module_of(saved, mmap=mmap)
        return module_of(copy, mmap=True)
