"""A pickled model's description, whose record of training was a plain dictionary."""

from typing import Any

from rowmill.migrations.folders import upgrade_record
from rowmill.recipes.models.folder.description import Description
from rowmill.recipes.models.folder.record import RunRecord


class FormerDescription(Description):
    def __setstate__(self, state: dict[str, Any]) -> None:
        record = RunRecord.from_json(upgrade_record(state["training"]))
        vars(self).update(state, training=record)
        object.__setattr__(self, "__class__", Description)
