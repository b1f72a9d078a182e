"""A trained model together with its columns: from files to predictions and metrics."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast, overload

import polars as pl
import torch
from torch import nn

import rowmill as rm
from rowmill.cpu.sharing import sharing_cores
from rowmill.recipes.data import forks
from rowmill.recipes.data.limits import MAX_CLASSES
from rowmill.recipes.data.names import shown
from rowmill.recipes.data.reading.dataset import Data, FilePath
from rowmill.recipes.data.reading.frames import as_frame
from rowmill.recipes.models.folder import commit
from rowmill.recipes.models.folder.description import Description, SavedModel, module_of
from rowmill.recipes.monitor import Monitor
from rowmill.recipes.settings import EvaluateOptions, ReadOptions, check_range
from rowmill.recipes.tasks import catalogue
from rowmill.recipes.tasks.base import Answer, Answerer, Record, task_of
from rowmill.recipes.tasks.records.columnwise import FrameRecords
from rowmill.recipes.tasks.retrieval.label import retrieval_label
from rowmill.recipes.tasks.retrieval.listing import Lister, ListOptions
from rowmill.recipes.tasks.retrieval.recommender import Recommender
from rowmill.recipes.tasks.supervised import scoring
from rowmill.recipes.tasks.supervised.label import row_label
from rowmill.recipes.tasks.supervised.new_data import encoded, open_for


@dataclass
class Predictor:
    """`module` is the torch model. Methods that read data also take `ReadOptions`' fields."""

    description: Description
    module: nn.Module

    @classmethod
    def load(cls, path: FilePath, *, mmap: bool = False) -> "Predictor":
        def build(saved: SavedModel) -> "Predictor":
            rm.precompile(module := module_of(saved, mmap=mmap))
            return cls(saved.description, module)

        return catalogue.using(Path(path), build)

    def quantize(self, bits: int = 8) -> "Predictor":
        """A copy for serving, whose tables have 8, 4 or 2 bits a number."""
        return Predictor(replace(self.description, bits=bits), rm.quantize(self.module, bits))

    def save(self, path: FilePath, *, overwrite: bool = False) -> None:
        with commit.writing(folder := Path(path)):
            commit.check_target(folder, overwrite)
            rm.save(folder / (weights := commit.fresh_name("weights")), self.module)
            commit.publish(folder, self.description, weights)

    @property
    def classes(self) -> tuple[str, ...]:
        """The label's values: none for a regression. Of two, the probability is the second's."""
        return getattr(self.description.schema.label, "classes", ())

    @sharing_cores()
    def evaluate(
        self,
        data: Data,
        *,
        by: str | None = None,
        group: str | None = None,
        plot: FilePath | None = None,
        negative_rate: float | None = None,
        importance: bool = False,
        items: Data = None,
        top: int | None = None,
        next: bool = False,
        monitor: Monitor | None = None,
        **reading: Any,
    ) -> dict[str, Any]:
        """`rows` and the task's metrics, as `rowmill evaluate --json` prints them.

        Args:
            data: Labelled rows, in any form that `train` takes.
            by: Add `segments`: the metrics of the rows with each value of this column.
            group: Add `gauc`: the mean AUC within this column's values, weighted by their rows.
            plot: Draw the task's picture into this .png, .svg or .pdf file.
            negative_rate: The share of the negatives that these rows kept. By default, all.
            importance: Add how much the loss rises when each column is shuffled.
            items: For a retrieval model, the only ones to choose among, as `recommend` takes them.
            top: For a retrieval model, the length of the lists that are scored; 20 by default.
            next: For a retrieval model, predict each event from those before it.
            monitor: Is told of the progress.
        """
        task = task_of(self.description.schema)
        options = EvaluateOptions(
            importance,
            items,
            top=top,
            next=next,
            by=by,
            group=group,
            plot=plot,
            negative_rate=negative_rate,
        )
        catalogue.refuse_foreign_options(type(task), options)
        how, monitor = ReadOptions.of("evaluate", reading), monitor or Monitor()
        result = task.evaluate(self.description, self.module, data, how, monitor, options)
        task.warn_if_useless(result)
        return result

    @overload
    def score(
        self, record: Record, *, context: Record | None = None, top: int | None = None
    ) -> Answer: ...

    @overload
    def score(
        self,
        record: Sequence[Record] | pl.DataFrame,
        *,
        context: Record | None = None,
        top: int | None = None,
    ) -> list[Answer]: ...

    def score(self, record: Any, *, context: Record | None = None, top: int | None = None) -> Any:
        """`predict`'s columns for a dict of raw values, or a list of such for dicts or a frame.

        It is safe in threads and in forked workers. The first call builds what later ones use.

        A retrieval model answers a user's record with the best `items`, their `scores` and the
        `basis`, and an item's with the nearest. Such a record may also have the options `history`,
        `exclude`, `items`, `where`, `seen` and `top`. With a user as the context, each item's
        record gets its `score` for that user.

        Args:
            record: values by column name. None, or no such key, is a missing value.
            context: values that all the records share, such as the user's. A record's own key wins.
            top: as for `predict`.
        """
        scorer = self._answerer()
        if type(record) is dict and context is None:
            return scorer.one(record, top)
        if not isinstance(context, Mapping | None):
            raise TypeError(f"context must map names to values, not be a {type(context).__name__}")
        records = record if isinstance(record, list | tuple) else _rows_of(record)
        if records is None:
            return (
                scorer.in_context([record], context, top)[0] if context else scorer.one(record, top)
            )
        return scorer.in_context(records, context, top) if context else scorer.many(records, top)

    def _answerer(self) -> Answerer:
        scorer = self.__dict__.get("_scorer")
        if scorer is None or scorer.module is not self.module:
            task = task_of(self.description.schema)
            scorer = task.scorer(self.description, self.module, serves=False)
            self.__dict__["_scorer"] = scorer
        return scorer

    def lister(self) -> Lister:
        """Return what answers `recommend` and `similar`. A model that ranks no items has none."""
        retrieval_label(self.description.schema)
        return cast(Recommender, self._answerer()).lister

    def recommend(
        self,
        users: Data = None,
        k: int | None = None,
        *,
        top: int | None = None,
        history: Data = None,
        seen: bool | None = None,
        exclude: Data = None,
        items: Data = None,
        where: Mapping[str, object] | None = None,
        keep: Sequence[str] = (),
        **reading: Any,
    ) -> pl.DataFrame:
        """Return a retrieval model's best items for each user, with `rank`, `score` and `basis`.

        Args:
            users: A list or an array of ids; or a table in any form that `train` takes, which may
                describe them too. By default those of `history`, or else all that the model knows.
            k: The same as `top`.
            top: How many items each user gets; 10 by default.
            history: A log of events that the model has not learnt, which follow each user's stored
                ones. A list of items, the oldest first, is the history of all the `users`.
            seen: Allow the items that a user has had. By default, as in training.
            exclude: Items that nobody gets, or a log of those that each user must not get.
            items: The only ones to choose among, in the forms of `users`. They may be new.
            where: For describing columns of the items, a value, a list of which any will do, or
                for numbers `{"min": .., "max": ..}`.
            keep: Columns of the side tables to add, such as a title.
        """
        options = ListOptions(_either(k, top), seen, history, exclude, items, where, keep)
        how = ReadOptions.of("recommend", reading)
        return pl.concat(self.lister().recommend(users, options, how, Monitor()))

    def similar(
        self,
        items: Data = None,
        k: int | None = None,
        *,
        top: int | None = None,
        among: Data = None,
        exclude: Data = None,
        where: Mapping[str, object] | None = None,
        keep: Sequence[str] = (),
        **reading: Any,
    ) -> pl.DataFrame:
        """Return the items nearest to each of these, by cosine. See `recommend` for the options.

        Args:
            among: The only items to choose among.
        """
        options = ListOptions(_either(k, top), exclude=exclude, items=among, where=where, keep=keep)
        how = ReadOptions.of("similar", reading)
        return pl.concat(self.lister().similar(items, options, how, Monitor()))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_scorer"}

    @sharing_cores()
    def predict(
        self, data: Data, *, keep: Sequence[str] = (), top: int | None = None, **reading: Any
    ) -> pl.DataFrame:
        """A row of the task's predictions for each of the data's.

        Args:
            data: Rows in any form that `train` takes.
            keep: Columns of the data to put first.
            top: Give this many of the likeliest classes, as `label_1`, `probability_1` and so on.
        """
        return pl.concat(self.predict_chunks(data, keep=keep, top=top, **reading))

    def predict_chunks(
        self,
        data: Data,
        *,
        keep: Sequence[str] = (),
        top: int | None = None,
        monitor: Monitor | None = None,
        **reading: Any,
    ) -> Iterator[pl.DataFrame]:
        """`predict` a piece at a time, for data of any size. The first piece has no rows."""
        forks.claim_polars()
        schema, monitor = self.description.schema, monitor or Monitor()
        check_range("top", top, 1, MAX_CLASSES)
        keep = [keep] if isinstance(keep, str) else list(dict.fromkeys(keep))
        label, how = row_label(schema), ReadOptions.of("predict", reading)
        empty = label.predictions(torch.empty(0, label.outputs), top)
        if clashes := [name for name in keep if name in empty.columns]:
            raise ValueError(f"cannot keep {shown(clashes[0])}: the predictions have that column")
        selection = schema.selection(labelled=False, also=keep)
        source = open_for(self.description, data, how, selection)
        monitor.stage("Predicting")
        yield pl.DataFrame(schema=dict.fromkeys(keep, pl.String) | dict(empty.schema))
        scorer = scoring.Scorer(self.module, label)
        for chunk, rows in encoded(schema, source.chunks(selection), monitor, labelled=False):
            kept = [chunk.kept(name).alias(name) for name in keep]
            for piece, outputs in scorer(rows, chunk.done):
                yield pl.DataFrame(
                    [*(cells[piece] for cells in kept), *label.predictions(outputs, top)]
                )


def _rows_of(table: object) -> FrameRecords | None:
    """Return the rows of a Polars, pandas or Arrow table, and None for anything else."""
    frame = as_frame(table) if len(getattr(table, "shape", ())) == 2 else None
    return None if frame is None else FrameRecords(frame)


def _either(k: int | None, top: int | None) -> int | None:
    if k is not None and top is not None:
        raise TypeError("k and top mean the same; pass one of them")
    return top if k is None else k
