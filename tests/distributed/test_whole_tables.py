"""`placement="auto"` against torch's own bags and one plain process."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

import rowmill as rm
from rowmill.distributed import routes
from rowmill.distributed.balancing import choose_whole_tables
from rowmill.ops.layout import Feature
from tests.distributed.support import OPTIMIZERS, assert_all_close, assert_identical, place
from tests.distributed.test_fused import came_from_kernels

BATCH = 12
PLAIN = {
    "huge": rm.Table(900, 8),
    "tiny": rm.Table(7, 8, pooling="mean", padding_idx=2),
    "a": rm.Table(200, 8, pooling="mean", padding_idx=150),
    **{name: rm.Table(rows, 8) for name, rows in zip("bcdef", range(180, 205, 5), strict=True)},
    **{f"wide{n}": rm.Table(60, 20, features=[f"wide{n}", f"twin{n}"]) for n in range(6)},
}
MIXED = PLAIN | {
    "raw": rm.Table(600, 8, keys=rm.Keys(min_count=2)),
    **{f"peak{n}": rm.Table(40, 4, pooling="max") for n in range(6)},
    **{f"rest{n}": rm.Table(40, 4, weight=torch.ones(40, 4) * n, freeze=True) for n in range(6)},
}
KINDS = {"plain": PLAIN, "mixed": MIXED}


def features(kind):
    return {f: table for name, table in KINDS[kind].items() for f in table.features or [name]}


class Model(nn.Module):
    def __init__(self, kind, device=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.kind, self.tables = kind, rm.Tables(KINDS[kind], device=device)
        self.head = nn.Linear(sum(table.dim for table in features(kind).values()), 1)

    def forward(self, bags):
        return self.head(self.tables(bags).tanh())[:, 0]


def batch(kind, number):
    """The ranks' parts are uneven or empty, and every other batch has sample weights."""
    (rank, size), rng, bags = place(), np.random.default_rng(number), {}
    cuts = [0, *([], [number % 4 * 3], [number % 3, 7])[size - 1], BATCH]
    for name, table in features(kind).items():
        offsets = np.cumsum([0, *rng.integers(5, size=BATCH)])
        ids = rng.integers(min(table.rows, 200), size=offsets[-1])
        ids[::5] = table.padding_idx or 0
        offsets = offsets[cuts[rank] : cuts[rank + 1] + 1]
        weights = rng.random(len(ids), np.float32)[offsets[0] : offsets[-1]]
        parts = [ids[offsets[0] : offsets[-1]], offsets - offsets[0]]
        parts += [weights] * (number % 2 * (table.pooling == "sum"))
        bags[name] = tuple(map(torch.from_numpy, parts))
    return bags


def build(kind, rule, placement="auto", device=None, seed=0):
    model = rm.distribute(Model(kind, device, seed), placement=placement, replicate_bytes=400)
    return model, OPTIMIZERS[rule]([p for p in model.parameters() if p.requires_grad])


def loss_of(model, number):
    return (model(batch(model.kind, number)) - 1).square().sum() * place()[1] / BATCH


def train(model, optimizer, steps, accumulate=1):
    norms = []
    for step in steps:
        for part in range(accumulate):
            loss_of(model, step * accumulate + part).backward()
        if accumulate > 1:
            norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        optimizer.step()
        optimizer.zero_grad()
    return norms


@torch.no_grad()
def values(model):
    limits = torch.tensor([table.rows for table in features(model.kind).values()])
    return model.tables(torch.arange(200)[:, None] % limits).numpy()


def held_rows():
    tables = build("mixed", "AdamW", device="meta")[0].tables
    return {name: getattr(tables, name).weight.detach().numpy() for name in MIXED}


@pytest.mark.parametrize("size", [2, 3])
def test_a_table_is_whole_on_one_rank_unless_it_is_too_large_or_small(on_ranks, size):
    results, whole = on_ranks(size, held_rows), Model("mixed").tables
    for name, table in MIXED.items():
        parts = [result[name] for result in results]
        holders = {"huge": size, "raw": size, "tiny": size}.get(name, 1)
        assert sum(len(part) > 0 for part in parts) == holders, name
        joined = parts[-1] if name == "tiny" else np.concatenate(parts)
        assert joined.shape == (table.rows, table.dim)
        np.testing.assert_array_equal(joined, whole.weight(name).detach())


def test_any_tables_are_balanced():
    rng, placed = np.random.default_rng(0), 0
    for size in rng.integers(2, 18, 200).tolist():
        count, spread = rng.integers(1, 40), rng.choice([0, 0.3, 2])
        rows, uses = 100 + rng.lognormal(8, spread, count).astype(int), rng.integers(1, 3, count)
        tables = [Feature("", str(n), 0, 0, int(own), 4, "sum") for n, own in enumerate(rows)]
        given = [
            t._replace(name=str(n)) for t, k in zip(tables, uses, strict=True) for n in range(k)
        ]
        shares = np.full((count, size), 1 / size)
        for name, rank in choose_whole_tables(given, set(), size).items():
            shares[int(name)], placed = np.arange(size) == rank, placed + 1
        assert 0 < (rows @ shares).min() <= (rows @ shares).max() <= 1.1001 * rows.sum() / size
        assert (uses @ shares).max() <= 1.2001 * uses.sum() / size
    assert placed > 1000


def one_step_by_torch():
    model, bags = Model("plain"), batch("plain", 1)
    owners = {f: name for name, table in PLAIN.items() for f in table.features or [name]}
    weights = {name: model.tables.weight(name).detach().requires_grad_() for name in PLAIN}
    parts = [
        nn.functional.embedding_bag(
            bags[name][0],
            weights[owners[name]],
            bags[name][1],
            mode=table.pooling,
            per_sample_weights=(*bags[name], None)[2],
            include_last_offset=True,
            padding_idx=table.padding_idx,
        )
        for name, table in features("plain").items()
    ]
    (model.head(torch.cat(parts, 1).tanh()) - 1).square().mean().backward()
    for weight in weights.values():
        weight.data -= 0.05 * weight.grad
    return values(model)


def one_step():
    model, optimizer = build("plain", "torch SGD")
    train(model, optimizer, [1])
    return values(model)


def test_a_step_is_torchs(on_ranks):
    assert_all_close(on_ranks(3, one_step), one_step_by_torch())


def trained(kind, rule, accumulate, few_bytes):
    model, optimizer = build(kind, rule)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(routes, "FEW_BYTES", few_bytes)
        return train(model, optimizer, range(5), accumulate), values(model)


@pytest.mark.parametrize(
    ("size", "call"),
    [
        (2, ("plain", "exact", 2, routes.FEW_BYTES)),
        (3, ("plain", "Counter", 1, 0)),
        (3, ("mixed", "AdamW", 2, 0)),
        (2, ("mixed", "torch Adagrad", 1, 0)),
    ],
)
def test_training_matches_one_process(on_ranks, size, call):
    results = on_ranks(size, trained, *call)
    assert_all_close(results, trained(*call))
    assert_identical(results)


def in_other_forms(dtype):
    """Whole batches of int32 without offsets, then two features, both of one rank's table."""
    torch.manual_seed(0)
    tables = rm.Tables({n: PLAIN[n] for n in ("b", "c", "wide0", "wide1")}, dtype=dtype)
    rm.distribute(tables, placement="auto", replicate_bytes=0)
    optimizer, ids = rm.optim.SGD(tables.parameters(), lr=0.1), torch.randint(60, (9, 6)).int()
    weights = torch.rand(9, 6, dtype=dtype, requires_grad=True)
    outs = [
        tables(ids),
        tables(ids[:, :2], features=["twin1", "wide1"]),
        tables(ids, None, weights),
    ]
    sum(out.mul_(2).sin().sum() for out in outs).backward()
    optimizer.step()
    return [found.detach().numpy() for found in (*outs, weights.grad, tables(ids))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_other_inputs_and_types(on_ranks, dtype):
    assert_all_close(on_ranks(2, in_other_forms, dtype), in_other_forms(dtype))


def fused_and_scaled():
    """The second step overflows, in rows of one rank."""
    model, optimizer = build("plain", "AdagradW")
    scaler, fused = torch.amp.GradScaler("cpu"), []
    if place()[1] > 1:
        rm.fuse(model).register_forward_hook(lambda *call: fused.append(came_from_kernels(call[2])))
    for step in range(5):
        scaler.scale(loss_of(model, 2 * step)).backward()
        if step == 1:
            (model.tables(torch.tensor([[3]]), features=["b"]) * torch.inf).sum().backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 2**15
    return any(fused), values(model)


def test_a_fused_model_under_a_scaler(on_ranks):
    fused, results = zip(*on_ranks(2, fused_and_scaled), strict=True)
    assert any(fused)
    assert_all_close(results, fused_and_scaled()[1])


def resumed(rule, placement, folder, end):
    model, optimizer = build("mixed", rule, placement, "meta", seed=end - 2)
    start = rm.load(folder, model, optimizer) if end > 2 else 0
    for step in range(start, end):
        train(model, optimizer, [step])
        rm.save(folder, model, optimizer, extra=step + 1, incremental=True)
    return values(model)


@pytest.mark.parametrize("rule", ["exact", "torch Adagrad"])
def test_a_checkpoint_passes_between_placements_and_sizes(on_ranks, tmp_path, rule):
    run = functools.partial(resumed, rule)
    on_ranks(3, run, "auto", tmp_path, 2)
    on_ranks(2, run, "rows", tmp_path, 3)
    on_ranks(2, run, "auto", tmp_path, 5)
    run("auto", tmp_path, 6)
    results = on_ranks(3, run, "auto", tmp_path, 7)
    model, optimizer = build("mixed", rule)
    train(model, optimizer, range(7))
    assert_all_close(results, values(model))
    rm.load(tmp_path, mapped := Model("mixed", "meta"), mmap=True)
    assert_all_close([values(mapped)], results[0], 0)


def reverse_entries(module, entries, *_):
    for key in reversed(list(entries)):
        entries.move_to_end(key)


def saved_and_loaded_in_reverse(folder):
    (model, optimizer), (other, _) = build("plain", "AdamW"), build("plain", "AdamW", seed=1)
    train(model, optimizer, [0])
    for own in (model, other):
        own.register_state_dict_post_hook(reverse_entries)
    rm.save(folder, model, optimizer)
    rm.load(folder, other)
    return values(other)


def test_a_hook_may_reorder_the_entries(on_ranks, tmp_path):
    results = on_ranks(2, saved_and_loaded_in_reverse, tmp_path)
    rm.load(tmp_path, mapped := Model("plain", "meta"), mmap=True)
    model, optimizer = build("plain", "AdamW")
    train(model, optimizer, [0])
    assert_all_close([*results, values(mapped)], values(model))


def with_faults():
    (rank, _), two = place(), {name: rm.Table(50, 4) for name in "ab"}
    with pytest.raises(ValueError, match="the tables differ"):
        rm.distribute(rm.Tables(two), placement=["rows", "auto"][rank], replicate_bytes=0)
    tables = rm.distribute(rm.Tables(two), placement="auto", replicate_bytes=0)
    with pytest.raises(RuntimeError, match="no state_dict"):
        tables.state_dict()
    with pytest.raises(IndexError, match="id 50"):
        tables(torch.tensor([[0, 49 + rank]]))
    optimizer, gradient = rm.optim.AdagradW(tables.parameters()), torch.ones(1, 8)
    gradient[0, 6] = 1 if rank else torch.nan
    tables(torch.tensor([[0, 7]])).backward(gradient)
    with pytest.raises(FloatingPointError, match="nan in column 2 of row 7 of table 'b'"):
        optimizer.step()
    return len(tables.a.weight), len(tables.b.weight)


def test_faults_are_errors_on_all_ranks(on_ranks):
    assert on_ranks(2, with_faults) == [(50, 0), (0, 50)]
    with pytest.raises(ValueError, match="placement must be 'rows' or 'auto'"):
        rm.distribute(nn.Linear(2, 2), placement="tables")
