"""A trained model together with its columns: from files to predictions and metrics."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

import rowmill as rm
from rowmill.recipes.features.drift import warn_of_drift
from rowmill.recipes.features.rows import EncodedRows, regroup
from rowmill.recipes.folder import description as folder
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.names import key, shown
from rowmill.recipes.reading.source import Chunk, Data, Dataset, FilePath
from rowmill.recipes.settings import ReadOptions
from rowmill.recipes.tasks.metrics import Scores

BATCH_ROWS = 4096


class Undrawn(torch.overrides.TorchFunctionMode):
    """Skips `normal_`, which on the meta device spends a second importing torch's compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.normal_ else func(*args, **kwargs or {})


@dataclass
class Predictor:
    """`module` is the torch model. Methods take `columns`, `format`, `encoding` and `decimal`."""

    description: folder.Description
    module: nn.Module

    @classmethod
    def load(cls, path: FilePath, *, mmap: bool = False) -> "Predictor":
        description = folder.read(Path(path))
        # Built without memory: a mapped or quantised model must not need room for float32 tables.
        with torch.random.fork_rng(devices=[]), torch.device("meta"), Undrawn():
            module = description.architecture.build(description.schema)
        if description.bits is not None:
            module = rm.quantize(module, description.bits)
        rm.load(Path(path) / folder.WEIGHTS, module, mmap=mmap)
        rm.precompile(module)
        return cls(description, module.eval())

    def quantize(self, bits: int = 8) -> "Predictor":
        """A copy for serving, whose tables have 8, 4 or 2 bits a number."""
        return Predictor(replace(self.description, bits=bits), rm.quantize(self.module, bits))

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        path = Path(path)
        folder.check_target(path, overwrite)
        folder.vacate(path)
        rm.save(path / folder.WEIGHTS, self.module)
        folder.write(path, self.description)

    @property
    def classes(self) -> tuple[str, ...]:
        """The label's values. Of two, the probability is that of the second."""
        return self.description.schema.label.classes

    def evaluate(
        self, data: Data, *, monitor: Monitor | None = None, **reading: Any
    ) -> dict[str, Any]:
        """`rows`, `logloss`, and `auc` for two classes or `accuracy` for more."""
        monitor = monitor or Monitor()
        monitor.stage("Evaluating")
        return score(
            self.module, labelled_rows(self.description, data, ReadOptions(**reading), monitor)
        )

    def predict(self, data: Data, *, keep: Sequence[str] = (), **reading: Any) -> pl.DataFrame:
        """A row for each of the data's: the columns `keep`, `label` if need be, `probability`."""
        return pl.concat(self.predict_chunks(data, keep=keep, **reading))

    def predict_chunks(
        self,
        data: Data,
        *,
        keep: Sequence[str] = (),
        monitor: Monitor | None = None,
        **reading: Any,
    ) -> Iterator[pl.DataFrame]:
        """`predict` a piece at a time, for data of any size. The first piece has no rows."""
        schema, monitor = self.description.schema, monitor or Monitor()
        keep = [keep] if isinstance(keep, str) else list(dict.fromkeys(keep))
        empty = self._predictions(torch.empty(0, len(self.classes)))
        if clashes := [name for name in keep if name in empty.columns]:
            raise ValueError(f"cannot keep {shown(clashes[0])}: the predictions have that column")
        names = list(dict.fromkeys([*schema.names(labelled=False), *keep]))
        chunks = _chunks(self.description, data, ReadOptions(**reading), names, monitor)
        monitor.stage("Predicting")
        yield pl.DataFrame(schema=dict.fromkeys(keep, pl.String) | dict(empty.schema))
        for chunk in chunks:
            kept, start = [chunk.cells[name] for name in keep], 0
            for rows, outputs in logits(self.module, [schema.encode(chunk, labelled=False)]):
                own = [column.slice(start, len(rows)) for column in kept]
                yield pl.DataFrame([*own, *self._predictions(outputs)])
                start += len(rows)

    def _predictions(self, outputs: Tensor) -> pl.DataFrame:
        if len(self.classes) == 2:
            return pl.DataFrame({"probability": outputs[:, 0].sigmoid().numpy()})
        probability, best = outputs.softmax(1).max(1)
        label = pl.Series(self.classes).gather(best.numpy())
        return pl.DataFrame({"label": label, "probability": probability.numpy()})


def _chunks(
    description: folder.Description,
    data: Data,
    reading: ReadOptions,
    names: list[str],
    monitor: Monitor,
) -> Iterator[Chunk]:
    """New data for a model. Without a header it has the training columns, the label or not."""
    columns, label = reading.names or description.file_columns, description.schema.label.name
    unlabelled = [name for name in columns if key(name) != key(label)]
    source = Dataset(data, reading, names, [columns, unlabelled] if columns else [])
    for number, chunk in enumerate(source.chunks(names)):
        if number == 0:
            warn_of_drift(description.schema, chunk)
        yield chunk
        monitor.advance(len(chunk), chunk.done)


def labelled_rows(
    description: folder.Description, data: Data, reading: ReadOptions, monitor: Monitor
) -> Iterator[EncodedRows]:
    schema = description.schema
    empty = True
    for chunk in _chunks(description, data, reading, schema.names(labelled=True), monitor):
        empty = False
        yield schema.encode(chunk, labelled=True)
    if empty:
        name = "the data frame" if isinstance(data, pl.DataFrame) else data
        name = ", ".join(map(str, name)) if isinstance(name, list | tuple) else name
        raise ValueError(f"{name} has no rows of data")


def logits(module: nn.Module, parts: Iterable[EncodedRows]) -> Iterator[tuple[EncodedRows, Tensor]]:
    """Batches and the model's outputs for them, always in float32."""
    module.eval()
    for rows in regroup(parts, BATCH_ROWS):
        with torch.no_grad():
            outputs = module(*rows.batch())
        yield rows, finite(outputs)


def finite(outputs: Tensor) -> Tensor:
    if not np.isfinite(outputs.numpy()).all():
        raise FloatingPointError("the model's output is not finite")
    return outputs


def score(module: nn.Module, parts: Iterable[EncodedRows]) -> dict[str, Any]:
    scores = Scores()
    for rows, outputs in logits(module, parts):
        scores.add(outputs, rows.labels)
    return scores.result()
