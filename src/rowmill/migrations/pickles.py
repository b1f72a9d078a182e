"""The names under which the pickles of earlier releases look for rowmill's classes.

A pickle names a class by its module, and Python imports that module to find it. So `FormerNames`
answers for the modules in `MOVED`: it makes those that are gone, and teaches the others their
former members.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

# Each former name, and today's. Both are relative to the package `rowmill`.
MOVED = {
    # Release 0.1
    "nn.keys.KeyMaps": "nn.key_maps.KeyMaps",
    "nn.tables._Stack": "nn.stacks._Stack",
    "ops.keymap.KeyedTable": "ops.keys.keymap.KeyedTable",
    "recipes.architecture.Architecture": "recipes.models.folder.architecture.Architecture",
    "recipes.columns.Column": "migrations.values.PickledColumn",
    "recipes.features.NumberFeature": "recipes.data.features.numeric.NumberFeature",
    "recipes.features.TokenFeature": "recipes.data.features.tokens.TokenFeature",
    "recipes.folder.Description": "migrations.descriptions.FormerDescription",
    "recipes.labels.Label": "recipes.tasks.classification.Classification",
    "recipes.latency_report.LatencyReport": "recipes.serving.latency_report.LatencyReport",
    "recipes.models.base.Stack": "recipes.models.base.FieldVectors",
    "recipes.predictor.Predictor": "recipes.serving.predictor.Predictor",
    "recipes.schema.Schema": "recipes.data.features.schema.Schema",
    "recipes.vocabulary.Vocabulary": "migrations.values.PickledVocabulary",
    "recipes.vocabulary._Index": "migrations.pickles.Discarded",
    # Release 0.2
    "recipes.features.columns.Column": "migrations.values.PickledColumn",
    "recipes.features.fitted.NumberFeature": "recipes.data.features.numeric.NumberFeature",
    "recipes.features.fitted.TokenFeature": "recipes.data.features.tokens.TokenFeature",
    "recipes.features.pairs.PairFeature": "recipes.data.features.pairs.PairFeature",
    "recipes.features.schema.RowWeight": "recipes.data.features.schema.RowWeight",
    "recipes.features.schema.Schema": "recipes.data.features.schema.Schema",
    "recipes.features.vocabulary.Vocabulary": "recipes.data.features.vocabulary.Vocabulary",
    "recipes.folder.architecture.Architecture": "recipes.models.folder.architecture.Architecture",
    "recipes.folder.description.Description": "migrations.descriptions.FormerDescription",
    "recipes.tasks.retrieval.Retrieval": "recipes.tasks.retrieval.task.Retrieval",
}

_FORMER_MODULES = {f"rowmill.{name}".rpartition(".")[0] for name in MOVED}


class Discarded:
    """This stands in for a pickled object that nothing needs any more."""


class _FormerMembers(Loader):
    """This loads a module with its `own` loader, if it has one, and adds its former members."""

    def __init__(self, own: Loader | None) -> None:
        self._own = own

    def exec_module(self, module: ModuleType) -> None:
        if self._own is not None:
            assert module.__spec__ is not None
            module.__loader__ = module.__spec__.loader = self._own
            self._own.exec_module(module)
        own_lookup = vars(module).get("__getattr__")

        def find(name: str) -> object:
            if moved := MOVED.get(f"{module.__name__}.{name}".removeprefix("rowmill.")):
                home, _, attribute = moved.rpartition(".")
                return getattr(importlib.import_module(f"rowmill.{home}"), attribute)
            if own_lookup is not None:
                return own_lookup(name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = find


class FormerNames:
    """This is a finder for `sys.meta_path`. It imports nothing until a class is asked for."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _FORMER_MODULES:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        spec.loader = _FormerMembers(spec.loader)
        return spec


sys.meta_path.insert(0, FormerNames())
