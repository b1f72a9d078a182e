"""Starting text tables from pretrained word vectors."""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import torch

from rowmill.io.vectors.read import each_block
from rowmill.recipes.data.features.schema import Schema
from rowmill.recipes.data.values import words
from rowmill.recipes.models.base import TableModel
from rowmill.recipes.monitor import log
from rowmill.recipes.ranks import RankGroup


class Pretrained:
    """A file's tokens, in the form that texts are read in. The vectors wait in a temporary file."""

    def __init__(self, path: str, scratch: Path) -> None:
        if not Path(path).exists():
            raise FileNotFoundError(f"{path}: no such file")
        self._path, self._file = path, tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        parts = []
        for block in each_block(Path(path)):
            self._file.write(block.values.tobytes())
            self.width: int = block.values.shape[1]
            valid = [token.encode(errors="replace").decode() for token in block.tokens]
            parts.append(pl.Series(valid, dtype=pl.String))
        spelled = pl.concat(parts)
        table = pl.DataFrame({"token": words.folded(spelled)}).with_row_index("row")
        # Of "us", "US" and "Us", the one in lower case is taken, or else the first.
        table = table.sort(pl.lit(table["token"] != spelled), maintain_order=True)
        self._rows = table.unique("token", keep="first")
        self.tokens = self._rows["token"]

    def close(self) -> None:
        self._file.close()

    @property
    def compounds(self) -> tuple[str, ...]:
        return tuple(self.tokens.filter(words.are_compounds(self.tokens)))

    def check_coverage(self, schema: Schema) -> None:
        texts = (f.vocabulary.tokens for f in schema.tokens if f.column.kind == "text")
        tokens = pl.concat(texts).unique()
        tokens = tokens.filter(~tokens.str.contains(" ", literal=True))
        if not (found := tokens.is_in(self.tokens.implode()).sum()):
            raise ValueError(f"{self._path} has a vector for none of the words in the text")
        if found < len(tokens) / 5:
            log.warning(f"{self._path} has vectors for only {found:,} of {len(tokens):,} words")

    def copy_into(self, model: TableModel, schema: Schema, ranks: RankGroup) -> None:
        """Words without a vector keep their small random start, as do most pairs of words."""
        for feature in schema.tokens:
            if feature.column.kind == "text":
                held, entries = model.tables.weight(feature.column.name), feature.vocabulary.entries
                own = entries.slice(ranks.first_row(held, len(entries)), len(held))
                found = own.with_row_index("place").join(self._rows, "token").sort("row")
                vectors = np.empty((len(found), self.width), np.float32)
                for vector, row in zip(vectors, found["row"], strict=True):
                    self._file.seek(row * vector.nbytes)
                    self._file.readinto(vector.data)
                with torch.no_grad():
                    held[found["place"].to_list()] = torch.from_numpy(vectors)
