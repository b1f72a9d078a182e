"""Whole steps at the sizes and widths where the kernels change their ways."""

from array import array

import pytest
import torch

import rowmill as rm
from rowmill.kernels.tables import sort
from rowmill.ops.lookup.staging import Stager
from tests.reference import bag_of, close, random_bags, seeded


def expected_step(specs, weights, ids, offsets, sample_weights, upstream):
    """The output, and the tables after a step of row-wise Adagrad, from torch in float64."""
    features = [(name, spec) for name, spec in specs.items() for _ in spec.features or [name]]
    weights = {name: weight.detach().double().requires_grad_() for name, weight in weights.items()}
    bags = torch.arange(len(offsets) - 1).repeat_interleave(offsets.diff().long())
    batch, outs = len(upstream), []
    for number, (name, spec) in enumerate(features):
        own = (bags // batch == number) & (ids != (-1 if spec.padding_idx is None else 0))
        rows = weights[name][ids[own]]
        if sample_weights is not None:
            rows = rows * sample_weights[own, None]
        sums = rows.new_zeros(batch, spec.dim).index_add(0, bags[own] % batch, rows)
        lengths = torch.bincount(bags[own] % batch, minlength=batch).clamp(min=1)
        outs.append(sums / lengths[:, None] if spec.pooling == "mean" else sums)
    out = torch.cat(outs, 1)
    out.backward(upstream.double())
    roots = {name: w.grad.square().mean(1, keepdim=True).sqrt() for name, w in weights.items()}
    return out, {name: w - 0.1 * w.grad / (roots[name] + 1) for name, w in weights.items()}


def check_step(specs, ids, offsets, sample_weights=None, dtype=torch.float32):
    """Returns the new weights, which have been compared with torch's."""
    torch.manual_seed(0)
    tables = rm.Tables(specs, dtype=dtype)
    optimizer = rm.optim.RowwiseAdagrad(tables.parameters(), lr=0.1, eps=1.0, seed=0)
    out = tables(ids, offsets, sample_weights)
    upstream = torch.randn(out.shape, generator=seeded()).to(dtype)
    before = {name: tables.weight(name) for name in specs}
    expected_out, expected = expected_step(specs, before, ids, offsets, sample_weights, upstream)
    out.backward(upstream)
    optimizer.step()
    tolerance = max(2e-5, torch.finfo(dtype).eps)
    close(out, expected_out, tolerance)
    for name in specs:
        close(tables.weight(name), expected[name], tolerance)
    return torch.cat([weight.detach().flatten() for weight in tables.parameters()])


@pytest.mark.parametrize("width", [1, 2, 6, 16, 31, 50, 300, 513, 1024, 1159])
def test_any_width(width):
    specs = {"a": rm.Table(50, width), "b": rm.Table(3, width, pooling="mean")}
    check_step(specs, *random_bags(specs, 9, seeded(width)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [31, 1159])
def test_half_precision(width, dtype):
    specs = {"a": rm.Table(50, width)}
    check_step(specs, *random_bags(specs, 9, seeded(), dtype=torch.int32), dtype=dtype)


@pytest.mark.parametrize("width", [16, 31, 600])
@pytest.mark.parametrize("plain", [True, False], ids=["plain", "weighted-and-padded"])
def test_short_bags_summed_by_row_in_backward(width, plain, set_threads, monkeypatch):
    calls, original = [], Stager.condense
    monkeypatch.setattr(Stager, "condense", lambda *args: calls.append(1) or original(*args))
    specs = {
        "large": rm.Table(200_000 // width * 16, width),
        "other": rm.Table(9, 4),
        "shared": rm.Table(700, width, features=["x", "y"], pooling="mean"),
        "tiny": rm.Table(2, width),
        "padded": rm.Table(5, width, padding_idx=None if plain else 0),
    }
    generator = seeded()
    ids, offsets = random_bags(specs, 100_000 // width, generator, longest=1)
    offsets[len(offsets) // 2 - 20 : len(offsets) // 2 - 10] = offsets[len(offsets) // 2 - 20]
    sample_weights = None if plain else torch.rand(len(ids), generator=generator)
    results = []
    for threads in (1, 2, 3):
        set_threads(threads)
        results.append(check_step(specs, ids, offsets, sample_weights))
    assert len(calls) == 3
    assert all(torch.equal(results[0], other) for other in results)


def test_a_long_table_is_sorted_by_all_threads(set_threads, monkeypatch):
    calls, original = [], sort._sort_together
    monkeypatch.setattr(sort, "_sort_together", lambda *args: calls.append(1) or original(*args))
    specs = {"a": rm.Table(4, 2), "b": rm.Table(100_000, 2, features=list("cdefgh"))}
    ids, offsets = random_bags(specs, 20_000, seeded())
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(check_step(specs, ids, offsets))
    assert len(calls) == 2
    assert all(torch.equal(results[0], other) for other in results)


@pytest.mark.parametrize("threads", [2, 7])
def test_uneven_work(threads, set_threads):
    """One bag holds half of the ids, one id fills the others, and most bags are empty."""
    set_threads(threads)
    specs = {f"t{number}": rm.Table(1000, 16, pooling="mean") for number in range(3)}
    lengths = torch.zeros(3 * 500, dtype=torch.int64)
    lengths[3], lengths[1200:] = 9000, 30
    ids = torch.randint(1000, (18_000,), generator=seeded())
    ids[9000:] = 7
    check_step(specs, ids, torch.cat([lengths[:1], lengths.cumsum(0)]))


@pytest.mark.parametrize(("rows", "width"), [(2**27 + 9, 16), (2**31 + 9, 1)])
def test_a_table_past_2_to_the_31_elements(rows, width, tmp_path):
    """The table is a file with holes, so that only the touched pages take any room."""
    file = tmp_path / "table"
    with file.open("wb") as handle:
        handle.truncate(2 * rows * width)
    weight = torch.from_file(str(file), True, rows * width, dtype=torch.bfloat16).view(rows, width)
    bag = bag_of([[0.0] * width], dtype=torch.bfloat16)
    bag.weight = torch.nn.Parameter(weight)
    optimizer = rm.optim.SGD(bag.parameters(), lr=1.0)
    ids = torch.tensor([[rows - 1], [8], [rows - 1], [rows // 2]])
    bag(ids).backward(torch.tensor([[1.0], [2], [4], [8]], dtype=weight.dtype).expand(4, width))
    optimizer.step()
    assert bag(ids)[:, -1].tolist() == weight[ids[:, 0], 0].tolist() == [-5, -2, -5, -8]
    with pytest.raises(IndexError):
        bag(torch.tensor([[rows]]))
    file.unlink()


@pytest.mark.parametrize(("features", "batch", "width"), [(1, 5000, 16), (70, 41, 4), (9, 70, 600)])
def test_one_id_a_bag_across_patches(features, batch, width, set_threads):
    set_threads(3)
    specs = {f"t{number}": rm.Table(300, width) for number in range(features)}
    ids = torch.randint(300, (features * batch,), generator=seeded())
    check_step(specs, ids, torch.arange(len(ids) + 1))


@pytest.mark.parametrize("count", [1, 63, 64, 65, 128, 129, 4097])
@pytest.mark.parametrize("bits", [1, 24, 25, 32])
def test_the_sort_is_stable_at_the_sizes_where_it_changes_its_way(count, bits):
    generator = seeded(count)
    choices = torch.randint(2**bits - (bits == 32), (max(2, count // 3),), generator=generator)
    rows = choices[torch.randint(len(choices), (count,), generator=generator)]
    entries = (rows << 32) | torch.randperm(count, generator=generator)
    tables, bounds = array("q", (0, 1, 0, bits)), torch.tensor([0, count])
    memory, found = sort.sort(tables, bounds.data_ptr(), entries.data_ptr(), count)
    actual = torch.from_numpy(memory.block).view(torch.int64)[:found]
    assert torch.equal(actual, entries[rows.argsort(stable=True)])
