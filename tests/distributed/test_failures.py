"""A fault on one rank is an error on all, after which they can go on."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rowmill as rm
from tests.distributed import support
from tests.distributed.support import assert_all_close, build, place, train, values


def with_a_bad_id():
    model, optimizer = build("AdagradW")
    train(model, optimizer, range(2))
    bags, _ = support.batch(9)
    if place()[0] == place()[1] - 1:
        bags["user"][0][0] = 301
    with pytest.raises(IndexError, match=r"301.*'user'|'user'.*301"):
        model(bags)
    train(model, optimizer, range(2, 4))
    return values(model)


def test_a_bad_id(on_ranks):
    assert_all_close(on_ranks(3, with_a_bad_id), with_a_bad_id())


def with_bad_offsets():
    model = rm.distribute(rm.EmbeddingBag(50, 4, sparse=True), replicate_bytes=0)
    with pytest.raises(ValueError, match=r"offsets\[1\] is 9") as caught:
        model(torch.arange(3), torch.tensor([0, 9 if place()[0] else 2]))
    return caught.value


def test_bad_offsets_are_a_runtime_error_too_on_every_rank(on_ranks):
    for error in on_ranks(2, with_bad_offsets):  # They have been pickled on the way.
        assert isinstance(error, ValueError)
        assert isinstance(error, RuntimeError)


def with_a_nan(nonfinite):
    """Only the last rank's rows get it. Under max pooling, rows are always fetched."""
    model = rm.distribute(rm.Tables({"t": rm.Table(90, 4, pooling="max")}), replicate_bytes=0)
    optimizer = rm.optim.AdagradW(model.parameters(), nonfinite=nonfinite)
    before = model.weight("t").detach().clone()
    gradient = torch.ones(3, 4)
    gradient[2, 1] = torch.nan if place()[0] == 0 else 1
    model(torch.tensor([[0], [40], [88]])).backward(gradient)
    if nonfinite == "raise":
        with pytest.raises(FloatingPointError, match="nan in column 1 of row 88 of table 't'"):
            optimizer.step()
    else:
        optimizer.step()
    assert torch.equal(model.weight("t"), before)
    return optimizer.skipped_steps


@pytest.mark.parametrize(("nonfinite", "skipped"), [("raise", 0), ("skip", 1)])
def test_a_gradient_that_is_not_finite(on_ranks, nonfinite, skipped):
    assert on_ranks(3, with_a_nan, nonfinite) == [skipped] * 3


def with_a_full_table():
    keyed = {
        "large": rm.Table(8, 4, keys=rm.Keys(evict=None)),
        "small": rm.Table(6, 4, keys=rm.Keys()),
    }
    model = rm.distribute(rm.Tables(keyed), replicate_bytes=100)
    keys = torch.stack([torch.arange(9), torch.arange(9) % 3], 1)
    with pytest.raises(RuntimeError, match="'large' is full"):
        model(keys)
    return model.key_maps.has_keys()


def test_a_shard_without_room_changes_no_rank(on_ranks):
    assert on_ranks(2, with_a_full_table) == [False, False]


def out_of_step(folder):
    model = rm.distribute(rm.Embedding(50, 4, sparse=True), replicate_bytes=0)
    with pytest.raises(RuntimeError, match="rank 0 is saving and rank 1 is"):
        model(torch.tensor([1])) if place()[0] else rm.save(folder, model)
    return model(torch.tensor([1])).tolist()


def test_saving_on_one_rank_alone(on_ranks, tmp_path):
    first, second = on_ranks(2, out_of_step, tmp_path)
    assert first == second
    assert not list(tmp_path.iterdir())


def refusals():
    rank, _ = place()
    with pytest.raises(ValueError, match="the tables differ"):
        rm.distribute(rm.Embedding(50 + rank, 4))
    with pytest.raises(ValueError, match="max_norm"):
        rm.distribute(rm.Embedding(50, 4, max_norm=1))
    with pytest.raises(ValueError, match="weight is on the meta device"):
        rm.distribute(nn.Linear(2, 2, device="meta"))
    written = rm.Tables({"t": rm.Table(50, 4)}, device="meta")
    nn.init.zeros_(written.weight("t"))
    with pytest.raises(ValueError, match="written to on the meta device"):
        rm.distribute(written)
    keyed = rm.Tables({"t": rm.Table(50, 4, keys=rm.Keys())})
    with pytest.raises(RuntimeError, match=r"use rm\.distribute"):
        DistributedDataParallel(copy.deepcopy(keyed))(torch.tensor([[5]]))
    keyed(torch.tensor([[5]]))
    with pytest.raises(ValueError, match="already holds raw keys"):
        rm.distribute(keyed)

    model = rm.distribute(rm.Embedding(50, 4, sparse=True), replicate_bytes=0)
    with pytest.raises(ValueError, match="already distributed"):
        rm.distribute(model)
    for whole in (copy.deepcopy, pickle.dumps, rm.quantize):
        with pytest.raises(TypeError, match=r"use rm\.save"):
            whole(model)
    with pytest.raises(RuntimeError, match="no state_dict"):
        model.state_dict()
    with pytest.raises(RuntimeError, match=r"before rm\.distribute"):
        model.reset_parameters()
    with pytest.raises(RuntimeError, match="uses a distributed table's weight directly"):
        model.weight.sum().backward()
    return True


def test_what_would_be_silently_wrong_is_refused(on_ranks):
    assert all(on_ranks(2, refusals))
