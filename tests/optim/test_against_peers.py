"""The same numbers as FBGEMM where its CPU code is right."""

import pytest
import torch

import rowmill as rm
from tests.optim.catalogue import Reference
from tests.reference import close, random_bags, seeded

tbe = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")

SPECS = {
    "a": rm.Table(40, 8, features=["a1", "a2"]),
    "b": rm.Table(7, 16),
    "c": rm.Table(90, 8),
}
LR, DECAY = 0.05, 0.2
Counter, Mode = tbe.CounterWeightDecayMode, tbe.WeightDecayMode


def plain(mode):
    return {"weight_decay_mode": mode, "weight_decay": DECAY}


def counter(mode, **settings):
    definition = tbe.CounterBasedRegularizationDefinition(mode, **settings)
    return plain(Mode.COUNTER) | {"counter_based_regularization": definition}


def cowclip(mode):
    definition = tbe.CowClipDefinition(mode, 3, weight_norm_coefficient=0.1, lower_bound=0.01)
    return plain(Mode.COWCLIP) | {"cowclip_regularization": definition}


DECAYS = {"weight_decay": DECAY}
CLIP = {"halflife": 3, "weight_norm_coefficient": 0.1, "lower_bound": 0.01}
FBGEMM = {
    "sgd": ("SGD", {}, {"optimizer": tbe.OptimType.EXACT_SGD}),
    "adagrad": ("Adagrad", {"eps": 1e-8}, {"optimizer": tbe.OptimType.EXACT_ADAGRAD}),
    "rowwise": ("RowwiseAdagrad", {}, {}),
    "rowwise-l2": ("RowwiseAdagrad", {"decay": "l2", **DECAYS}, plain(Mode.L2)),
    "rowwise-decoupled": ("RowwiseAdagrad", DECAYS, plain(Mode.DECOUPLE)),
    "adagradw": ("AdagradW", DECAYS, counter(Counter.ADAGRADW)),
    "adagradw-late": (
        "AdagradW",
        {"start_step": 9, **DECAYS},
        counter(Counter.ADAGRADW, adjustment_iter=9),
    ),
    "adagradw-warmup": (
        "AdagradW",
        {"warmup_cap": 0.12, **DECAYS},
        counter(Counter.ADAGRADW, counter_halflife=-2, adjustment_ub=0.12),
    ),
    "counter-lazy": (
        "CounterAdagrad",
        {"halflife": 3, "decay": "lazy", **DECAYS},
        counter(Counter.ADAGRADW, counter_halflife=3),
    ),
    "counter-l2": (
        "CounterAdagrad",
        {"halflife": 3, "decay": "l2", **DECAYS},
        counter(Counter.L2, counter_halflife=3),
    ),
    "counter-sgd": (
        "CounterAdagrad",
        {"halflife": 4, "lr_mode": "sgd", "adjustment": 2.0, **DECAYS},
        counter(
            Counter.DECOUPLE,
            counter_halflife=4,
            learning_rate_mode=tbe.LearningRateMode.COUNTER_SGD,
            adjustment_ub=2.0,
        ),
    ),
    "cowclip": ("CowClip", CLIP, cowclip(Counter.NONE)),
    "cowclip-decoupled": ("CowClip", CLIP | DECAYS, cowclip(Counter.DECOUPLE)),
}


def steps(count):
    generator = seeded(1)
    for _ in range(count):
        yield *random_bags(SPECS, 6, generator), torch.randn(6, 40, generator=generator)


def train(tables, name, options, count=50):
    optimizer = getattr(rm.optim, name)(tables.parameters(), lr=LR, **options)
    for ids, offsets, upstream in steps(count):
        tables(ids, offsets).backward(upstream)
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def fbgemm_like(tables, **options):
    place = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(spec.rows, spec.dim, *place) for spec in SPECS.values()],
        feature_table_map=[0, 0, 1, 2],
        learning_rate=LR,
        **({"optimizer": tbe.OptimType.EXACT_ROWWISE_ADAGRAD} | options),
    )
    for target, name in zip(module.split_embedding_weights(), SPECS, strict=True):
        target.copy_(tables.weight(name).detach())
    for ids, offsets, upstream in steps(50):
        module(ids, offsets).backward(upstream)
    return module


@pytest.mark.parametrize("case", FBGEMM)
def test_fifty_steps_match_fbgemm(case, path):
    name, options, their_options = FBGEMM[case]
    torch.manual_seed(0)
    tables = rm.Tables(SPECS)
    theirs = fbgemm_like(tables, **their_options)
    train(tables, name, options)
    expected = dict(zip(SPECS, theirs.split_embedding_weights(), strict=True))
    # FBGEMM drops plain weight decay unless the table is shared.
    for table in ["a"] if case.startswith("rowwise-") else SPECS:
        close(tables.weight(table), expected[table])


def test_adagradw_keeps_fbgemms_state():
    torch.manual_seed(0)
    tables = rm.Tables(SPECS)
    theirs = fbgemm_like(tables, **counter(Counter.ADAGRADW)).get_optimizer_state()[1]
    ours = train(tables, "AdagradW", DECAYS).state_dict()["state"][1]  # table "b" is alone in it
    assert ours.keys() == theirs.keys() == {"sum", "prev_iter", "row_counter", "iter"}
    for name in ours:
        close(ours[name].flatten(), theirs[name].flatten())


@pytest.mark.parametrize("name", ["RowwiseAdagrad", "AdagradW"])
def test_fifty_steps_on_several_tables_match_the_formula(name, path):
    torch.manual_seed(0)
    tables = rm.Tables(SPECS)
    references = {table: Reference(name, tables.weight(table)) for table in SPECS}
    group = train(tables, name, DECAYS).param_groups[0]
    for ids, offsets, upstream in steps(50):
        sums = {table: {} for table in SPECS}
        for number, (feature, part) in enumerate(tables.split(upstream.double()).items()):
            own = sums[feature[0]]
            for bag, gradient in enumerate(part.numpy(), start=6 * number):
                for row in ids[offsets[bag] : offsets[bag + 1]].tolist():
                    own[row] = own.get(row, 0) + gradient
        for table, reference in references.items():
            reference.step(group, sums[table])
    for table, reference in references.items():
        close(tables.weight(table), reference.weight)
