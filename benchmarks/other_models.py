"""Thirty models from Torch-RecHub and DeepCTR-Torch, as their libraries define them.

Each reads 20 fields with tables of 100,000 x 16, and where it can, 4 numbers and a history of up to
50 items. Layers have the library's default sizes, or else those of its examples.
"""

import contextlib
import inspect
import io
import sys
from types import ModuleType
from typing import Any, NamedTuple

import torch

ROWS, WIDTH, HISTORY = 100_000, 16, 50
FIELDS = ["item", *(f"field{n}" for n in range(19))]
NUMBERS = [f"number{n}" for n in range(4)]
SEQUENCES = ("hist_item", "skipped", "liked")
RECHUB = {
    "ranking": "WideDeep DeepFM DCN DCNv2 FiBiNet AutoInt DIN BST DIEN",
    "multi_task": "MMOE PLE ESMM",
    "matching": "DSSM YoutubeDNN SASRec",
}
DEEPCTR = "WDL DeepFM DCN DCNMix xDeepFM AutoInt FiBiNET PNN NFM AFM DIN DIEN MMOE PLE ESMM"
NAMES = [f"rechub.{name}" for names in RECHUB.values() for name in names.split()]
NAMES += [f"deepctr.{name}" for name in DEEPCTR.split()]


class OtherModel(NamedTuple):
    module: torch.nn.Module
    input_of: Any  # makes the argument of `forward` from the result of `random_columns`


def random_columns(size):
    """Return a batch whose ids are skewed, and whose histories are padded with 0."""

    def ids(*shape):
        return torch.rand(size, *shape).pow(3).mul(ROWS - 1).long() + 1

    lengths = torch.randint(2, HISTORY + 1, (size,))
    is_real = torch.arange(HISTORY) < lengths.unsqueeze(1)
    columns = {"lengths": lengths, "negatives": ids(4)}
    columns.update((name, ids()) for name in FIELDS)
    columns.update((name, torch.rand(size)) for name in NUMBERS)
    columns.update((name, ids(HISTORY) * is_real) for name in SEQUENCES)
    return columns


def _from_rechub(name):
    sys.modules.setdefault(
        "torch_rechub.trainers", ModuleType("trainers")
    )  # it needs more packages
    from torch_rechub import models
    from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
    from torch_rechub.models import matching, multi_task, ranking  # noqa: F401

    def sequence(column, pooling="concat", table="item", width=WIDTH):
        return SequenceFeature(column, ROWS, width, pooling, shared_with=table, padding_idx=0)

    fields = [SparseFeature(field, ROWS, WIDTH) for field in FIELDS]
    numbers = [DenseFeature(number) for number in NUMBERS]
    item, context, everything = fields[:1], fields[1:], numbers + fields
    history, pooled = [sequence("hist_item")], [sequence("hist_item", "mean")]
    deep, tower = {"dims": [256, 128], "dropout": 0.2}, {"dims": [128, WIDTH]}
    tasks, heads = ["classification", "classification"], [{"dims": [8]}, {"dims": [8]}]
    match name:
        case "WideDeep":
            arguments = numbers, fields, deep
        case "DeepFM":
            arguments = everything, fields, deep
        case "DCN" | "DCNv2":
            arguments = everything, 3, deep
        case "FiBiNet":
            arguments = fields, deep
        case "AutoInt":
            arguments = fields, numbers
        case "DIN":
            arguments = context, history, item, deep, {}
        case "BST":
            arguments = context, history, item, deep
        case "DIEN":
            arguments = context, history, [sequence("skipped")], item, deep
        case "MMOE":
            arguments = everything, tasks, 4, tower, heads
        case "PLE":
            arguments = everything, tasks, 1, 2, 1, tower, heads
        case "ESMM":
            arguments = fields[:10], fields[10:], deep, deep
        case "DSSM":
            arguments = fields[10:] + pooled, fields[:10], tower, tower
        case "YoutubeDNN":
            arguments = context + pooled, item, [sequence("negatives")], tower
        case "SASRec":
            tables = {"seq": None, "liked": "seq", "skipped": "seq"}
            arguments = ([sequence(own, table=table, width=64) for own, table in tables.items()],)
    family = next(family for family, names in RECHUB.items() if name in names.split())
    module = getattr(getattr(models, family), name)(*arguments)
    return OtherModel(module, lambda columns: columns | {"seq": columns["hist_item"]})


def _from_deepctr(name):
    # On import the library would ask the web for its latest version.
    offline = sys.modules.setdefault("deepctr_torch.utils", ModuleType("utils"))
    offline.check_version = lambda version: None
    from deepctr_torch import models
    from deepctr_torch.inputs import DenseFeat, SparseFeat, VarLenSparseFeat

    kind, features = getattr(models, name), [SparseFeat(field, ROWS, WIDTH) for field in FIELDS]
    if name != "AFM":
        features += [DenseFeat(number) for number in NUMBERS]
    if name in ("DIN", "DIEN"):
        items = SparseFeat("hist_item", ROWS, WIDTH, embedding_name="item")
        history = VarLenSparseFeat(items, HISTORY, length_name="lengths")
        module = kind([*features, history], ["item"])
    elif "linear_feature_columns" in inspect.signature(kind).parameters:
        module = kind(features, features)
    else:
        module = kind(features)
    order = list(module.feature_index)
    return OtherModel(
        module, lambda columns: torch.column_stack([columns[n].float() for n in order])
    )


def build(name):
    """Return the model that has one of the `NAMES`."""
    library, _, kind = name.partition(".")
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()):
        return {"rechub": _from_rechub, "deepctr": _from_deepctr}[library](kind)
