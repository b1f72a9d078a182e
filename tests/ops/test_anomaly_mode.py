"""Torch's anomaly detection finds a NaN in a table's gradient, and makes no gradient dense."""

import pytest
import torch

import rowmill as rm
from rowmill.ops.gradient.rows import RowGradient

pytestmark = [pytest.mark.usefixtures("path"), pytest.mark.filterwarnings("ignore::UserWarning")]
IDS = torch.tensor([[1], [3], [1]])


@pytest.fixture
def tables():
    tables = rm.Tables({"a": rm.Table(5, 2, weight=torch.zeros(5, 2))})
    optimizer = rm.optim.SGD(tables.parameters(), lr=1.0)
    with torch.autograd.set_detect_anomaly(True):
        yield tables, optimizer


def test_a_step_touches_only_the_rows_that_were_looked_up(tables, monkeypatch):
    tables, optimizer = tables
    monkeypatch.delattr(RowGradient, "to_dense")
    (tables(IDS) + tables(IDS)).sum().backward()
    optimizer.step()
    assert tables.a.weight[:, 0].tolist() == [0, -4, 0, -2, 0]


def test_a_nan_is_still_found(tables):
    with pytest.raises(RuntimeError, match="returned nan values"):
        tables[0](IDS).backward(torch.tensor([[0, 0], [0, torch.nan], [0, 0]]))


def test_the_mask_of_nans_acts_as_any_other(tables):
    tables[0](IDS).sum().backward()
    mask = next(tables[0].parameters()).grad.isnan()
    for use in (lambda m: m * 2, lambda m: m + m, lambda m: ~m, torch.Tensor.float, torch.any):
        assert torch.equal(use(mask), expected := use(torch.zeros(5, 2, dtype=torch.bool)))
        assert use(mask).dtype == expected.dtype
    mask[2] = True
    assert mask.sum() == 2
