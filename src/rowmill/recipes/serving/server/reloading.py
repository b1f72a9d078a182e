"""The folder's current model, replaced whole when a new commit has loaded and scored a record."""

import gc
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rowmill.recipes.models.folder.description import DESCRIPTION, SavedModel, module_of
from rowmill.recipes.serving.server.sharing import log, shared_module
from rowmill.recipes.serving.server.signature import TensorSpec, placeholder_record, specs_of
from rowmill.recipes.tasks import catalogue
from rowmill.recipes.tasks.base import Answerer, task_of
from rowmill.recipes.tasks.records.encoder import Record
from rowmill.recipes.tasks.records.scorer import Answer

# A damaged commit is tried again at doubling intervals, since it may be a copy that is under way.
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1.0, 60.0
_SEVERAL = 8  # records, which go through other kernels than a single one does


class LoadedModel(NamedTuple):
    """One version of the model. `example` is a record of made-up values, which may be shown."""

    scorer: Answerer
    version: int
    example: Record
    inputs: dict[str, TensorSpec]
    version_header: tuple[bytes, bytes]

    def sample_answer(self, top: int | None = None) -> Answer:
        """Score the example, to learn the outputs' names and types."""
        return self.scorer.many([self.example], top)[0]


class LiveModel:
    """Read `current` once for each request. `refresh` may run on another thread.

    Args:
        folder: The model's folder.
        mmap: Map the folder's tables, and do not read them into memory.
        scratch: A folder that several workers share, or None for a lone one.
    """

    def __init__(self, folder: Path, *, mmap: bool, scratch: Path | None) -> None:
        self._folder, self._mmap, self._scratch = folder, mmap, scratch
        # This is given the version that each later load brings, or None if it fails.
        self.on_reload: Callable[[int | None], None] = lambda version: None
        self._seen = self._stamp()
        self._retry_at, self._retry_after = float("inf"), _FIRST_RETRY_SECONDS
        self.current = catalogue.using(folder, self._load)

    def _stamp(self) -> tuple[int, ...]:
        try:
            status = (self._folder / DESCRIPTION).stat()
        except OSError:
            return ()
        return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size

    def _load(self, saved: SavedModel) -> LoadedModel:
        if self._scratch and os.name != "nt":
            module = shared_module(saved, self._scratch, mmap=self._mmap)
        else:
            module = module_of(saved, mmap=self._mmap)
        schema = saved.description.schema
        scorer = task_of(schema).scorer(saved.description, module, serves=True)
        example = scorer.warmed()
        for count in (1, _SEVERAL):  # so that no request waits for the compiler
            scorer.many([example] * count)
        made_up = placeholder_record(schema)
        showable = {name: made_up.get(name) for name in example}
        header = b"model-version", b"%d" % saved.version
        return LoadedModel(scorer, saved.version, showable, specs_of(made_up), header)

    def refresh(self) -> None:
        """Take up the folder's commit if it is new. If that fails, the old one stays."""
        is_new = (stamp := self._stamp()) != self._seen
        if not is_new and time.monotonic() < self._retry_at:
            return
        self._seen, self._retry_at = stamp, float("inf")
        try:
            self.current = catalogue.using(self._folder, self._load)
        except Exception as error:
            self._retry_after = _FIRST_RETRY_SECONDS if is_new else 2 * self._retry_after
            self._retry_after = min(self._retry_after, _LAST_RETRY_SECONDS)
            self._retry_at = time.monotonic() + self._retry_after
            if is_new:
                self.on_reload(None)
                log.error("still serving version %d: %s", self.current.version, error)
        else:
            self.on_reload(self.current.version)
            log.info("serving version %d", self.current.version)
        gc.collect()  # A fused model refers to itself, so nothing else would free its tables.
