"""The names under which earlier releases' pickles and programs look for this package's classes."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

# For each former module, where its classes are now. Both are relative to this package.
_HOMES = {
    "": {"Reading": "settings.ReadOptions", "Settings": "settings.TrainOptions"},
    "architecture": {"Architecture": "folder.architecture.Architecture"},
    "columns": {"Column": "features.columns.Column"},
    "features": {
        "NumberFeature": "features.fitted.NumberFeature",
        "TokenFeature": "features.fitted.TokenFeature",
    },
    "folder": {"Description": "folder.description.Description"},
    "labels": {"Label": "tasks.classification.Classification"},
    "latency_report": {"LatencyReport": "serving.latency_report.LatencyReport"},
    "predictor": {"Predictor": "serving.predictor.Predictor"},
    "schema": {"Schema": "features.schema.Schema"},
    "vocabulary": {
        "Vocabulary": "features.vocabulary.Vocabulary",
        # A cache, which a vocabulary drops as it is unpickled.
        "_Index": "renamed.Discarded",
    },
}
_STILL_PACKAGES = ("", "features", "folder")


class Discarded:
    """Stands in for a pickled object that nothing needs any more."""


def find(module: str, name: str) -> Any:
    """The `__getattr__` of a former module. It imports nothing until a class is asked for."""
    if name not in _HOMES[module]:
        raise AttributeError(f"module {f'{__package__}.{module}'.strip('.')!r} has no {name!r}")
    home, _, attribute = _HOMES[module][name].rpartition(".")
    return getattr(importlib.import_module(f"{__package__}.{home}"), attribute)


def register() -> None:
    """Make the modules that no longer have a file importable."""
    for name in _HOMES.keys() - _STILL_PACKAGES:
        module = ModuleType(f"{__package__}.{name}")
        vars(module)["__getattr__"] = functools.partial(find, name)
        sys.modules.setdefault(module.__name__, module)
