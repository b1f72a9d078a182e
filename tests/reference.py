"""Lookups written out id by id in float64, and random inputs for them."""

import itertools

import torch

import rowmill as rm


def pool(weight, ids, offsets, mode, padding=None, sample_weights=None):
    """`offsets` ends with the number of ids."""
    bags = []
    for begin, end in itertools.pairwise(offsets.tolist()):
        kept = [at for at in range(begin, end) if ids[at] != padding]
        if not kept:
            bags.append(weight[0].double() * 0)
            continue
        rows = weight[ids[kept]].double()
        if sample_weights is not None:
            rows = rows * sample_weights[kept, None].double()
        bags.append(rows.max(0).values if mode == "max" else getattr(rows, mode)(0))
    return torch.stack(bags)


def pool_tables(specs, weights, ids, offsets, sample_weights=None):
    features = [(name, spec) for name, spec in specs.items() for _ in spec.features or [name]]
    batch = (len(offsets) - 1) // len(features)
    return torch.cat(
        [
            pool(
                weights[name],
                ids,
                offsets[number * batch : (number + 1) * batch + 1],
                *(spec.pooling, spec.padding_idx, sample_weights),
            )
            for number, (name, spec) in enumerate(features)
        ],
        1,
    )


def random_bags(specs, batch, generator, longest=3, dtype=torch.int64):
    """Flat ids and offsets for `Tables(specs)`; some bags are empty."""
    rows = [spec.rows for name, spec in specs.items() for _ in spec.features or [name]]
    lengths = torch.randint(longest + 1, (len(rows), batch), generator=generator)
    ids = [
        torch.randint(size, (int(count),), generator=generator)
        for size, count in zip(rows, lengths.sum(1), strict=True)
    ]
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.flatten().cumsum(0)])
    return torch.cat(ids).to(dtype), offsets.to(dtype)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def bag_of(values, mode="sum", dtype=torch.float32, **options):
    """A trainable bag with sparse gradients and these rows."""
    values = torch.as_tensor(values).to(dtype, copy=True)
    options = {"freeze": False, "sparse": True, "mode": mode} | options
    return rm.EmbeddingBag.from_pretrained(values, **options)


def close(actual, expected, tolerance=1e-5):
    actual = actual.detach().to_dense() if isinstance(actual, torch.Tensor) else actual
    expected = expected.detach().to_dense() if isinstance(expected, torch.Tensor) else expected
    actual, expected = (torch.as_tensor(x, dtype=torch.float64) for x in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
