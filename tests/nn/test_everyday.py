"""Ordinary PyTorch practice must train rowmill's modules as it trains torch's dense ones."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import rowmill as rm
from tests.nn.twins import BATCHES, ROWS, Model, assert_same, twins
from tests.reference import bag_of, close

pytestmark = pytest.mark.usefixtures("path")

# One makes the gradients deferred, and the other COO.
either_optimizer = pytest.mark.parametrize(
    "kind", [rm.optim.SGD, torch.optim.SGD], ids=["rowmill", "torch"]
)


def check_loop(kind, step, prepare=lambda model: None, tolerance=1e-5):
    """`step(model, optimizer, ids)` must return, and leave in the model, the same for both."""
    ours, theirs = twins()
    results = []
    for model, own in [(ours, kind), (theirs, torch.optim.SGD)]:
        optimizer = own(model.parameters(), lr=0.05)
        prepare(model)
        results.append([step(model, optimizer, ids) for ids in BATCHES])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    assert_same(ours, theirs, tolerance)
    assert not torch.equal(ours.bag.weight.float(), twins()[0].bag.weight)


def triple(param):
    param.grad.mul_(3)


def plain_step(model, optimizer, ids):
    optimizer.zero_grad()
    model(ids).backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.Adagrad, {}),
        (torch.optim.SparseAdam, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_torchs_sparse_optimizers(kind, options):
    ours, theirs = twins()
    for table in (theirs.words, theirs.bag, *theirs.tables.values()):
        table.sparse = True
    for model in (ours, theirs):
        params = [p for part in (model.words, model.bag, model.tables) for p in part.parameters()]
        optimizer = kind(params, lr=0.05, **options)
        for ids in BATCHES:
            optimizer.zero_grad(set_to_none=False)
            model(ids[:2]).backward()
            model(ids[2:]).backward()
            optimizer.step()
    assert_same(ours, theirs)


CLIPS = {
    "2-norm": lambda params, **options: clip_grad_norm_(params, 0.5, **options),
    "1-norm": lambda params, **options: clip_grad_norm_(params, 0.5, 1, True, **options),
    "max-norm": lambda params, **options: clip_grad_norm_(params, 0.1, "inf", **options),
    "value": lambda params, **options: clip_grad_value_(params, 0.02, **options),
}


@either_optimizer
@pytest.mark.parametrize("foreach", [None, False, True])
@pytest.mark.parametrize("clip", CLIPS)
def test_accumulating_and_clipping(kind, clip, foreach):
    def step(model, optimizer, ids):
        model.zero_grad(set_to_none=bool(foreach))
        for part in ids.split(2):
            model(part).backward()
        norm = CLIPS[clip](model.parameters(), foreach=foreach)
        optimizer.step()
        return norm

    check_loop(kind, step)


@either_optimizer
@pytest.mark.parametrize("clip", CLIPS)
def test_the_gradient_tools_never_visit_idle_rows(kind, clip):
    """This table's rows share their memory. Its dense gradient would take 48 GB."""
    bag = rm.EmbeddingBag.from_pretrained(torch.ones(6).expand(2**31, 6), False, sparse=True)
    optimizer, scaler = kind(bag.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
    with torch.profiler.profile(profile_memory=True) as profile:
        for row in (5, 2**31 - 1):
            scaler.scale(bag(torch.tensor([[row, 7]])).sum()).backward()
        scaler.unscale_(optimizer)
        CLIPS[clip](bag.parameters())
        assert bag.weight.grad.to_sparse(1)._indices().tolist() == [[5, 7, 2**31 - 1]]
        bag.zero_grad(set_to_none=False)
        rm.zero_grad(bag)
    assert max(event.cpu_memory_usage for event in profile.events()) < 1 << 20


@either_optimizer
def test_clipping_can_refuse_a_nonfinite_norm(kind):
    bag = bag_of(torch.ones(3, 6))
    _optimizer = kind(bag.parameters(), lr=0.1)
    (bag(torch.tensor([[1]])).sum() * torch.nan).backward()
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(bag.parameters(), 1.0, error_if_nonfinite=True)


@either_optimizer
def test_module_and_parameter_hooks(kind):
    def prepare(model):
        model.words.register_forward_pre_hook(lambda _, args: ((args[0] + 1) % ROWS,))
        model.tables.register_forward_hook(lambda _, args, out: out.mul_(2))
        model.words.register_forward_hook(lambda _, args, out: out.relu_())
        model.bag.register_full_backward_pre_hook(lambda _, gradients: (-gradients[0],))
        model.bag.weight.register_hook(lambda gradient: gradient * 0.5)
        model.words.weight.register_post_accumulate_grad_hook(triple)

    check_loop(kind, plain_step, prepare)


@either_optimizer
def test_a_hook_that_freezes_some_rows(kind):
    mask = (torch.arange(ROWS) % 2).float()[:, None]
    check_loop(kind, plain_step, lambda m: m.bag.weight.register_hook(lambda g: g * mask))


def test_stepping_inside_the_backward_pass():
    ours, theirs = twins()
    for model, kind in [(ours, rm.optim.SGD), (theirs, torch.optim.SGD)]:
        for param in model.parameters():
            own = kind([param], lr=0.05)
            param.register_post_accumulate_grad_hook(lambda _, o=own: o.step() or o.zero_grad())
        for ids in BATCHES:
            model(ids).backward()
    assert_same(ours, theirs)


@either_optimizer
@pytest.mark.parametrize("clip", [False, True])
def test_grad_scaler_unscales_and_skips_an_overflow(kind, clip):
    def prepare(model):
        model.scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    def step(model, optimizer, ids):
        optimizer.zero_grad()
        loss = model(ids)
        if torch.equal(ids, BATCHES[1]):
            loss = loss + model.bag(ids).sum() * 1e36
        model.scaler.scale(loss).backward()
        if clip:
            model.scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.5)
        model.scaler.step(optimizer)
        model.scaler.update()
        return model.scaler.get_scale()

    check_loop(kind, step, prepare)


@either_optimizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(kind, dtype):
    def step(model, optimizer, ids):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            types = [part(ids[:, :2]).element_size() for part in (model.bag, model.tables)]
            loss = model(ids)
        loss.backward()
        optimizer.step()
        return types

    check_loop(kind, step, tolerance=2e-3)


@either_optimizer
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(kind, reentrant):
    def step(model, optimizer, ids):
        optimizer.zero_grad()
        one = torch.ones((), requires_grad=True)
        checkpoint(lambda x: model(ids) * x, one, use_reentrant=reentrant).backward()
        optimizer.step()

    check_loop(kind, step)


@either_optimizer
def test_a_retained_graph_and_autograd_grad(kind):
    def step(model, optimizer, ids):
        optimizer.zero_grad()
        loss = model(ids)
        (gradient,) = torch.autograd.grad(loss, model.bag.weight, retain_graph=True)
        loss.backward(retain_graph=True)
        loss.backward(inputs=[model.bag.weight])
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        optimizer.step()
        return gradient.to_dense()

    check_loop(kind, step)


@either_optimizer
def test_a_penalty_on_the_whole_table(kind):
    def step(model, optimizer, ids):
        optimizer.zero_grad()
        (model.words.weight.square().sum() + model(ids) + model.bag.weight[3].sum()).backward()
        optimizer.step()

    check_loop(kind, step)


@either_optimizer
def test_inference_mode_before_and_between_steps(kind):
    def step(model, optimizer, ids):
        with torch.inference_mode():
            loss = model(ids.clone())
        assert loss.is_inference()
        plain_step(model, optimizer, ids)
        return loss

    check_loop(kind, step)


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        ours, theirs = twins()
        close(ours(BATCHES[0]), theirs(BATCHES[0]))
    with torch.no_grad():
        close(ours(BATCHES[0]), theirs(BATCHES[0]))
        assert_same(ours, theirs)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def decaying_twins():
    """Both have taken a step and hold a gradient. Rowmill's has decay pending."""
    ours, theirs = twins()
    options = {"lr": 0.05, "weight_decay": 1.0}
    pairs = [
        (ours, rm.optim.SGD(ours.parameters(), decay="exact", **options)),
        (theirs, torch.optim.SGD(theirs.parameters(), **options)),
    ]
    for model, optimizer in pairs:
        plain_step(model, optimizer, BATCHES[0, :1])
    return pairs


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded]
)
def test_a_copy_in_mid_training_goes_its_own_way(clone):
    ours, theirs = decaying_twins()
    before, copied = copy.deepcopy(theirs[0]), clone(ours)
    for pair in (copied, theirs):
        plain_step(*pair, BATCHES[1])
    assert_same(copied[0], theirs[0])
    assert_same(ours[0], before)


@pytest.mark.parametrize(
    "move",
    [
        lambda model: model.double(),
        lambda model: model.to(torch.float64).to("cpu", torch.float32),
        lambda model: model.share_memory(),
    ],
)
def test_moving_a_model_that_holds_gradients_and_pending_decay(move):
    pairs = decaying_twins()
    for model, optimizer in pairs:
        move(model)
        model(BATCHES[1]).backward()
        optimizer.step()
    assert_same(pairs[0][0], pairs[1][0])


@either_optimizer
def test_sixteen_bit_models(kind):
    check_loop(kind, plain_step, lambda model: model.bfloat16(), tolerance=0.05)


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_made_on_the_meta_device(assign):
    theirs = twins()[1]
    with torch.device("meta"):
        ours = Model()
    loss = ours(BATCHES[0].to("meta"))
    loss.backward()
    assert loss.is_meta
    ours.zero_grad()
    if not assign:
        ours.to_empty(device="cpu")
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()), assign=assign)
    for model, kind in [(ours, rm.optim.SGD), (theirs, torch.optim.SGD)]:
        plain_step(model, kind(model.parameters(), lr=0.05), BATCHES[0])
    assert_same(ours, theirs)


def test_moving_to_the_meta_device_with_gradients():
    model, _optimizer = decaying_twins()[0]
    assert model.to("meta")(BATCHES[0].to("meta")).is_meta
    assert all(value.is_meta for value in model.state_dict().values())


def test_an_average_of_the_weights():
    averages = []
    for model, optimizer in decaying_twins():
        averages.append(torch.optim.swa_utils.AveragedModel(model))
        for ids in BATCHES:
            plain_step(model, optimizer, ids[:1])
            getattr(optimizer, "settle", lambda: None)()
            averages[-1].update_parameters(model)
    assert_same(*averages)


def test_per_sample_gradients_with_torch_func():
    gradients = []
    for model in twins():
        params = {name: p.detach() for name, p in model.named_parameters()}
        loss = torch.func.grad(lambda p, ids, m=model: torch.func.functional_call(m, p, (ids,)))
        gradients.append(torch.func.vmap(loss, (None, 0))(params, BATCHES)["words.weight"])
    close(*gradients)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_jit_trace():
    ours, theirs = twins()
    close(torch.jit.trace(ours, BATCHES[0])(BATCHES[1, :2]), theirs(BATCHES[1, :2]))
