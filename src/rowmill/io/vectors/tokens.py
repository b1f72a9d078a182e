"""Lists of tokens as callers give them."""

from collections.abc import Iterable, Mapping, Set
from numbers import Integral


def in_order(tokens: object, what: str) -> list[str]:
    """Return the token of each row, from a sequence or from a mapping of token to row."""
    if isinstance(tokens, Mapping):
        rows = list(tokens.values())
        if not all(isinstance(row, Integral) for row in rows) or sorted(rows) != [
            *range(len(rows))
        ]:
            raise ValueError(f"{what} is a mapping, so its values must be the rows 0, 1, 2, ...")
        tokens = sorted(tokens, key=tokens.__getitem__)
    unordered = isinstance(tokens, Set) and not isinstance(tokens, type({}.keys()))
    if unordered or isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
        raise TypeError(f"{what} must be strings in row order, not a {type(tokens).__name__}")
    tokens = list(tokens)
    for position, token in enumerate(tokens):
        if not isinstance(token, str):
            raise TypeError(f"{what} must hold strings, but position {position} is {token!r}")
    return [str(token) for token in tokens]
