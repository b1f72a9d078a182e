"""A model without interactions."""

from collections.abc import Sequence

from torch import Tensor, nn

from rowmill.recipes.models.base import Field, TableModel, dense_input


class Linear(TableModel):
    """One linear layer on the fields' vectors: logistic regression, and on text fastText."""

    def __init__(self, fields: Sequence[Field], numbers: int, outputs: int) -> None:
        super().__init__(fields)
        self.output = nn.Linear(self.width + numbers, outputs)

    def head(self, numbers: Tensor, embedded: Tensor) -> Tensor:
        return self.output(dense_input(embedded, numbers))
