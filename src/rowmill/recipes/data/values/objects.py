"""Values as Python, NumPy, pandas and torch hold them."""

import collections
import datetime
import math
import sys
from collections.abc import Mapping, MappingView

import numpy as np

LISTS = (list, tuple, set, frozenset, np.ndarray, range, collections.deque, MappingView)
PLAIN = (str, int, float, bool, bytes, datetime.date, datetime.time, datetime.timedelta)
_PRINTED_NULLS = ("None", "nan", "NaN", "NaT", "<NA>")


def unwrapped(value: object) -> object:
    """Return None for any library's null, a `list` for any sequence, and a tensor's number."""
    if type(value) in (str, int, bytes, list) or value is None:
        return value
    if type(value) is float:
        return None if math.isnan(value) else value
    if (torch := sys.modules.get("torch")) and isinstance(value, getattr(torch, "Tensor", ())):
        tensor = value.detach().cpu()  # type: ignore[attr-defined]
        value = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if value is np.ma.masked:
        return None
    if isinstance(value, str):  # A member of an enumeration of texts prints as its name.
        return str.__str__(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, LISTS) or len(getattr(value, "shape", ())) == 1:
        return list(value)  # type: ignore[call-overload]
    if isinstance(value, np.timedelta64):
        value = float(value / np.timedelta64(1, "s"))
    elif isinstance(value, np.float16):  # Polars prints it in this width.
        value = np.float32(value)
    return None if not isinstance(value, Mapping) and str(value) in _PRINTED_NULLS else value
