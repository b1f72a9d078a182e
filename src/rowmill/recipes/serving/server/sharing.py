"""Tables that several workers can share, also after updates.

An update stores its rows as patches, and each mapped page that gets one becomes a process's own.
So the first worker to load such a commit writes it out whole, and all map that copy.
"""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

from torch import nn

import rowmill as rm
from rowmill.io import disk
from rowmill.io.checkpoint import manifest
from rowmill.io.checkpoint.reader import Reader
from rowmill.recipes.models.folder.description import SavedModel
from rowmill.recipes.serving.predictor import module_of

log = logging.getLogger("rowmill.serve")


def shared_module(saved: SavedModel, scratch: Path) -> nn.Module:
    """`scratch` is a folder that all workers know. It keeps the latest copy."""
    with Reader(saved.weights) as reader:
        is_whole = len(reader.index.files) == 1
    if is_whole:
        return module_of(saved, mmap=True)
    copy = replace(saved, folder=scratch)
    with disk.locked(scratch, wait=True):
        if not (copy.weights / manifest.NAME).exists():
            patched = module_of(saved, mmap=True)
            for earlier in scratch.glob("weights*"):  # Those who map it keep its pages.
                shutil.rmtree(earlier)
            try:
                rm.save(copy.weights, patched)
            except OSError as error:
                log.warning("workers do not share the updated rows: %s", error)
                return patched
        return module_of(copy, mmap=True)
