"""Each kind of table beside a twin of plain torch modules, and the tools that both are put through.

A twin has the same `state_dict` names for its weights. Its keys are rows: it is told which row of
its own each raw key stands for, and there is room for all of them.
"""

import contextlib
import copy
import io
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import rowmill as rm

ROWS, WIDTH, LR, DECAY = 6, 4, 0.125, 0.5
KINDS = ("plain", "exact", "keys", "bf16", "tied", "stacked")
EVERY_ID = torch.arange(ROWS)[:, None].expand(-1, 2)


def as_keys(ids):
    return ids * 10**15 + 7


class Model(nn.Module):
    def __init__(self, kind, ours):
        super().__init__()
        self.kind, self.ours = kind, ours
        if ours and kind in ("keys", "stacked"):
            keys = {"keys": rm.Keys(seed=1)} if kind == "keys" else {}
            self.tables = rm.Tables({name: rm.Table(ROWS, WIDTH, **keys) for name in "ab"})
        else:
            make = (lambda *s: rm.Embedding(*s, sparse=True)) if ours else nn.Embedding
            self.tables = nn.ModuleDict({name: make(ROWS, WIDTH) for name in "ab"})
        if kind == "bf16":
            self.tables.bfloat16()
        self.head = nn.Linear(WIDTH, ROWS, bias=False)
        if kind == "tied":
            self.head.weight = self.tables.a.weight

    def rows(self, ids):
        if isinstance(self.tables, rm.Tables):
            return self.tables(as_keys(ids) if self.kind == "keys" else ids)
        return torch.cat([self.tables.a(ids[:, 0]), self.tables.b(ids[:, 1])], 1).float()

    def forward(self, ids):
        first, second = self.rows(ids).chunk(2, 1)
        return self.head(first + second.tanh())


class Run:
    """A model and its optimizer. Every kind but "plain" decays every row at every step."""

    def __init__(self, kind, ours, model=None):
        self.kind, self.ours, self.model = kind, ours, model or Model(kind, ours)
        self.steps, self.optimizer = 0, self.new_optimizer()

    def new_optimizer(self):
        decay = 0 if self.kind == "plain" else DECAY
        if self.ours:
            return rm.optim.SGD(self.model.parameters(), LR, weight_decay=decay, decay="exact")
        return torch.optim.SGD(self.model.parameters(), LR, weight_decay=decay)

    def backward(self, call=None):
        self.steps += 1
        ids = torch.tensor([[self.steps % 2, 2], [self.steps % 3, 2]])  # rows 3 to 5 stay idle
        self.optimizer.zero_grad()
        (self.model if call is None else call)(ids).sin().mean().backward()

    def step(self, call=None):
        self.backward(call)
        self.optimizer.step()

    def blank(self):
        return Model(self.kind, self.ours)

    def go_on_with(self, model):
        self.model = model
        self.optimizer = self.new_optimizer()


def pair(kind):
    torch.manual_seed(0)
    ours, theirs = Run(kind, True), Run(kind, False)
    rows = ours.model.rows(EVERY_ID).detach()  # which admits raw keys
    with torch.no_grad():
        theirs.model.head.weight.copy_(ours.model.head.weight)
        theirs.model.tables.a.weight.copy_(rows[:, :WIDTH])
        theirs.model.tables.b.weight.copy_(rows[:, WIDTH:])
    return ours, theirs


@torch.no_grad()
def seen(model):
    """Every row as a lookup gives it, then as the weights show it. Keys got rows in their order."""
    return model.rows(EVERY_ID), model(EVERY_ID), *(weight_of(model, n).float() for n in "ab")


def weight_of(model, name):
    return getattr(model.tables, name).weight


def assert_alike(kind, ours, theirs):
    tolerance = 0.06 if kind == "bf16" else 1e-5
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


# The tools. Each may change its run, and returns tensors that the twin's must equal.


def read_directly(run):
    weight = weight_of(run.model, "a")
    views = weight[4], weight.data[5], weight.detach().float().numpy().copy(), weight @ weight.T
    return [torch.as_tensor(view).detach().float().clone() for view in views]


def write_directly(run):
    with torch.no_grad():
        weight_of(run.model, "a")[4] = 0.5
    weight = weight_of(run.model, "b")
    weight.data = weight.data.clamp(-0.5, 0.5)


def hold_aliases(run):
    entry, view = run.model.state_dict()["tables.a.weight"], weight_of(run.model, "a").data[3:]
    run.step()
    array = weight_of(run.model, "b").detach().view(torch.uint8).numpy()
    run.step()
    held = torch.from_numpy(array.copy()).view(entry.dtype)
    return [held.float(), entry.float().clone(), view.float().clone()]


def through_state_dict(run):
    torch.save([run.optimizer.state_dict(), run.model.state_dict()], file := io.BytesIO())
    optimizer, model = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    run.go_on_with(run.blank())
    run.optimizer.load_state_dict(optimizer)
    run.model.load_state_dict(model)


def roll_back(run):
    best = copy.deepcopy(run.model.state_dict())
    run.step()
    run.model.load_state_dict(best)


def deep_copy(run):
    run.model, run.optimizer = copy.deepcopy((run.model, run.optimizer))


def through_pickle(run):
    run.model, run.optimizer = pickle.loads(pickle.dumps((run.model, run.optimizer)))


def convert_and_back(run):
    if run.kind != "bf16":
        run.model.double().float()


def average(run):
    averaged = AveragedModel(run.model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    for _ in range(3):
        run.step()
        averaged.update_parameters(run.model)
    return seen(averaged.module)


def prune_a_table(run):
    module = run.model.tables.b
    prune.custom_from_mask(module, "weight", torch.arange(ROWS)[:, None].expand(-1, WIDTH) != 4)
    run.step()
    prune.remove(module, "weight")


def replicate(run):
    parallel = nn.parallel.DistributedDataParallel(run.model)
    run.step(lambda ids: parallel(ids) + run.model.rows(ids.flip(1)).sum())


def compile_model(run):
    torch.compiler.reset()
    compiled = torch.compile(run.model, backend="eager")
    run.step(compiled)
    run.step(compiled)
    with torch.no_grad():
        return [compiled(EVERY_ID)]


def through_folder(save, load):
    def tool(run):
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            save(run.model, Path(folder))
            run.step()  # which the load must undo, with all its decay
            other = run.blank()
            load(run.model, Path(folder))
            load(other, Path(folder))
        return seen(other)

    return tool


def save_safetensors(model, folder):
    import safetensors.torch

    safetensors.torch.save_model(model, folder / "model.safetensors")


def load_safetensors(model, folder):
    import safetensors.torch

    safetensors.torch.load_model(model, folder / "model.safetensors")


def save_accelerate(model, folder):
    import accelerate

    accelerate.Accelerator(cpu=True).save_model(model, folder)


def load_accelerate(model, folder):
    import accelerate

    before = list(model.parameters())
    values = copy.deepcopy(model)
    accelerate.load_checkpoint_in_model(values, folder)  # which replaces torch's parameters
    model.load_state_dict(values.state_dict())
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


def save_distributed(model, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    dcp.save(get_model_state_dict(model), checkpoint_id=folder, no_dist=True)


def load_distributed(model, folder):
    import torch.distributed.checkpoint as dcp

    dcp.load(model.state_dict(), checkpoint_id=folder, no_dist=True)


def through_transformers(run):
    import transformers

    class Config(transformers.PretrainedConfig):
        model_type = "twin"

    class Wrapper(transformers.PreTrainedModel):
        config_class = Config
        _tied_weights_keys = (
            {"inner.head.weight": "inner.tables.a.weight"} if run.kind == "tied" else {}
        )

        def __init__(self, config):
            super().__init__(config)
            self.inner = run.blank()
            self.post_init()

    transformers.logging.disable_progress_bar()
    saved = Wrapper(Config(tie_word_embeddings=True))
    saved.inner = run.model
    with tempfile.TemporaryDirectory() as folder:
        saved.save_pretrained(folder)
        run.go_on_with(Wrapper.from_pretrained(folder, dtype=torch.float32).inner.train())


def share_memory(run):
    run.model.share_memory()
    run.steps += 1
    worker = torch.multiprocessing.get_context("fork").Process(target=run.step)
    worker.start()
    worker.join()
    if worker.exitcode:
        run.step()  # for its error
    run.go_on_with(copy.deepcopy(run.model))


def interrupted(call, moment):
    """Raise KeyboardInterrupt at the nth call or return, which is where Python runs handlers.

    Returns how many such moments there were.
    """
    left = moment

    def profile(frame, event, _):
        nonlocal left
        # Python swallows an exception in a finaliser.
        skipped = event == "c_call" or frame.f_code.co_name in ("__del__", "_remove", "interrupted")
        if not skipped and (left := left - 1) == 0:
            raise KeyboardInterrupt

    # Torch's own context managers are written in Python, and an interrupt can leave them entered.
    with contextlib.suppress(KeyboardInterrupt), torch.set_grad_enabled(torch.is_grad_enabled()):
        try:
            sys.setprofile(profile)
            call()
        finally:
            sys.setprofile(None)
    return moment - left


def interrupt_a_step(run):
    """A step that is stopped is taken again, unless it had been taken."""
    run.backward()
    if not run.ours:
        return run.optimizer.step()
    weight = run.model.head.weight
    taken = run.optimizer.state.get(weight, {}).get("iter", 0)
    for moment in range(5, 10**6, 37):
        interrupted(run.optimizer.step, moment)
        if run.optimizer.state.get(weight, {}).get("iter", 0) > taken:
            break
    return None


TOOLS = {
    "read": read_directly,
    "write": write_directly,
    "aliases": hold_aliases,
    "state_dict": through_state_dict,
    "roll back": roll_back,
    "deepcopy": deep_copy,
    "pickle": through_pickle,
    "to": convert_and_back,
    "average": average,
    "prune": prune_a_table,
    "ddp": replicate,
    "compile": compile_model,
    "rm.save": through_folder(lambda m, f: rm.save(f, m), lambda m, f: rm.load(f, m)),
    "safetensors": through_folder(save_safetensors, load_safetensors),
    "accelerate": through_folder(save_accelerate, load_accelerate),
    "torch.distributed.checkpoint": through_folder(save_distributed, load_distributed),
    "transformers": through_transformers,
    "shared memory": share_memory,
    "interrupt": interrupt_a_step,
}

REFUSED = {
    ("keys", "prune"): "none of them can be pruned",
    ("stacked", "prune"): "none of them can be pruned",
    ("tied", "ddp"): "to have sparse gradient",  # as with torch's own sparse module
    ("keys", "ddp"): "use rm.distribute",
    ("keys", "shared memory"): "use rm.distribute",
}
