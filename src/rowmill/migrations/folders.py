"""From what earlier releases wrote in a model folder to today's form, JSON to JSON.

`model.json` had version 1 in release 0.1, and version 2 in release 0.2.
"""

import math
import re

from rowmill.io.jsontext import JsonObject

VERSION_1_FILES = {"weights": ["weights"], "vocabulary": ["vocabulary.parquet"]}
# Release 0.2 also gave a search's weights the role "checkpoint".
FORMER_NAME = re.compile(r"weights|vocabulary\.parquet|checkpoint-[0-9a-f]{16}")
# Release 0.1 stored these for options that were left out.
_FIRST_DEFAULTS = {"model": "deepfm", "dense_lr": 0.002, "patience": 3}


def upgrade(document: JsonObject) -> JsonObject:
    """Return a `model.json` of version 1 or 2 as version 3. Later ones are left as they are."""
    if document["version"] >= 3:
        return document
    absent = {
        "files": VERSION_1_FILES,
        "saved_at": 1,
        "pairs": [],
        "weight": None,
        "side_tables": [],
        "constant": [],
        "plain_lines": False,
        "bits": None,
    }
    changed = {
        "version": 3,
        "label": {"task": "classification"} | document["label"],
        "training": upgrade_record(document["training"]),
    }
    return absent | document | changed


def upgrade_record(record: JsonObject) -> JsonObject:
    """Return the record of a run, as `RunRecord.from_json` takes it."""
    settings, data = record.get("settings", {}), record.get("data", [])
    plan = {"trials": 0, "share": settings.get("valid_fraction") or 0.1, "uses_all_rows": False}
    plan |= record.get("plan", {})
    began_in_first_release = not plan.pop("hides_ids", False)
    filled_in = [name for name, value in _FIRST_DEFAULTS.items() if settings.get(name) == value]
    summary = record.get("summary")
    return {
        "settings": settings,
        "filled_in": filled_in if began_in_first_release else [],
        # Retrieval had one digest, which covered its own way to hold rows out.
        "data": [] if isinstance(data, str) else data,
        "plan": plan,
        "trials": _searched_trials(record),
        "summary": summary and _summary(summary, settings),
        "history": record.get("history", []),
        "updates": record.get("updates", {}),
    }


def _summary(summary: JsonObject, settings: JsonObject) -> JsonObject:
    """Release 0.1 chose only the batch size, for 128 to 255 steps in an epoch."""
    rows = summary["train_rows"]
    batch_size = min(max(2 ** int(math.log2(max(rows / 128, 1))), 16), 4096)
    chosen = {name: settings.get(name) for name in ("model", "dim", "lr", "dense_lr", "patience")}
    chosen["batch_size"] = settings.get("batch_size") or batch_size
    return {"learnt_rows": rows, "chosen": chosen, "trials": []} | summary


def _searched_trials(record: JsonObject) -> list[JsonObject]:
    """Release 0.2 kept only the loss of each trial, and more of its `leader`."""
    trials = []
    for trial in record.get("trials", []):
        loss = {name: v for name, v in trial.items() if name != "chosen" and v is not None}
        trials.append({"chosen": trial["chosen"], "validation": loss, "tuning": {}, "progress": {}})
    if leader := record.get("leader"):
        trials[leader["trial"]] |= {
            "validation": leader["validation"],
            "tuning": {"calibration": leader["calibration"]},
            "progress": _progress(leader["progress"]),
        }
    return trials


def upgrade_checkpoint(extra: JsonObject) -> JsonObject:
    """Return the `extra` of an unfinished run's checkpoint in today's form."""
    if "misses" not in extra["progress"]:
        return extra
    copies = extra.get("copies", {})  # Only retrieval had these, and trials.
    trials = [
        {
            "chosen": trial["chosen"],
            "validation": trial["validation"],
            "tuning": {name: trial[name] for name in ("smoothing", "prior")},
            "progress": _progress(trial["progress"]),
        }
        for trial in extra.get("trials", [])
    ]
    weights = {name: [copies[name]] if name in copies else [] for name in ("average", "best")}
    return {"progress": _progress(extra["progress"]), "trials": trials, **weights}


def _progress(progress: JsonObject) -> JsonObject:
    """Earlier releases counted the epochs without an improvement."""
    kept = {name: value for name, value in progress.items() if name != "misses"}
    return kept | {"improved_at": progress["epoch"] - progress["misses"]}
