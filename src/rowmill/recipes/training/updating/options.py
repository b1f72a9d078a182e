"""What an update is asked to do. It is checked before torch is loaded."""

from dataclasses import dataclass

from rowmill.recipes.data.features.table_files import Joins, join_requests
from rowmill.recipes.data.reading.dataset import Data
from rowmill.recipes.settings import NEGATIVE_RATES, check_range


@dataclass(frozen=True)
class UpdateOptions:
    """`recipes.update` explains them."""

    epochs: int | None
    force: bool
    dry_run: bool
    check: Data | None
    negative_rate: float | None
    join: Joins

    def __post_init__(self) -> None:
        check_range("epochs", self.epochs, 1, 1 << 30)
        check_range("negative_rate", self.negative_rate, *NEGATIVE_RATES)

    def require_tables_alone(self) -> None:
        """Refuse these options for an update that has no labelled rows."""
        if not join_requests(self.join):
            raise ValueError("give the update some labelled rows, or a side table with --join")
        if (self.epochs, self.negative_rate) != (None, None):
            raise ValueError(
                "--epochs and --negative-rate are for labelled rows, and there are none"
            )
