"""Why a part of a model, or a whole call, is left to torch."""

import linecache
from collections.abc import Iterable
from typing import NamedTuple


class Cause(NamedTuple):
    """`what` names a thing that is not compiled, and `where` is its place in the user's code."""

    what: str
    where: str = ""

    def __str__(self) -> str:
        return f"{self.what}\n    {self.where}" if self.where else self.what


class UnsuitedError(Exception):
    """The kernels cannot take this call, so the model runs as written. Users never see this."""


class UnfusableError(Exception):
    """A rule raises this to leave its operation to torch. `what` follows "relu, which ..."."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what


class UnrecordableError(Exception):
    """A function does something that no replay of its torch calls could repeat."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause


class StrictError(NotImplementedError):
    """A model that was fused with `strict=True` has parts that are left to torch."""

    @classmethod
    def naming(cls, causes: Iterable[Cause]) -> "StrictError":
        listed = "".join(f"\n  {cause}" for cause in dict.fromkeys(causes))
        return cls(
            f"rm.fuse cannot compile{listed}\n"
            "The model is no longer fused. Without strict=True, these parts run in torch."
        )


def place_of(file: str, line: int) -> str:
    return f'File "{file}", line {line}: {linecache.getline(file, line).strip()}'
