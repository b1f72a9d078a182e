"""Every kind of table meets every tool of PyTorch's, and ends as its plain twin does."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.state.twins import KINDS, REFUSED, TOOLS, assert_alike, pair, seen

SLOW = ("compile", "transformers", "shared memory")


@pytest.fixture(scope="module", autouse=True)
def _one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def use(kind, tool, runs):
    """Decay is pending when the tool comes, since nothing has read a weight after the last step."""
    for run in runs:
        run.step()
    ours, theirs = (TOOLS[tool](run) for run in runs)
    assert_alike(kind, ours, theirs)


def finish(kind, runs):
    for run in runs:
        run.step()
    assert_alike(kind, *(seen(run.model) for run in runs))


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_with_a_tool(kind, tool):
    runs = pair(kind)
    if (kind, tool) in REFUSED:
        with pytest.raises((TypeError, RuntimeError), match=REFUSED[kind, tool]):
            TOOLS[tool](runs[0])
        return
    use(kind, tool, runs)
    finish(kind, runs)


@settings(max_examples=15)
@given(
    kind=st.sampled_from(KINDS),
    tools=st.lists(st.sampled_from([tool for tool in TOOLS if tool not in SLOW]), max_size=5),
)
def test_any_sequence_of_tools(path, kind, tools):
    runs = pair(kind)
    for tool in tools:
        if (kind, tool) not in REFUSED:
            use(kind, tool, runs)
    finish(kind, runs)
    assert torch.is_grad_enabled()
