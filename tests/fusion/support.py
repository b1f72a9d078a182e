"""Comparing a fused model with its unfused twin."""

import copy

import torch
from torch import nn

import rowmill as rm
from rowmill.fusion import trees


class Formula(nn.Module):
    """A model that is `function(self, *arguments)`, with these submodules and parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def twins(model, frozen=True, **options):
    """Frozen unless a test is about the model's Python, since TorchDynamo's traces are slow."""
    return model, rm.fuse(copy.deepcopy(model), frozen=frozen, **options)


def is_fused(output):
    return output.grad_fn.name() == "FusedBackward"


def assert_near(found, expected, tolerance=1e-4, what=""):
    """Within `tolerance` of the largest expected value, or of 1 if that is more."""
    assert (found is None) == (expected is None), what
    if expected is not None:
        found, expected = found.detach().to_dense(), expected.detach().to_dense()
        scale = max(1.0, float(expected.nan_to_num(0, 0, 0).abs().max())) if expected.numel() else 1
        torch.testing.assert_close(
            *(found, expected),
            rtol=0,
            atol=tolerance * scale,
            equal_nan=True,
            msg=lambda text: f"{what}: {text}",
        )


def outputs_and_gradients(model, *args, **kwargs):
    """By name, under seeded gradients of the outputs. Float arguments get gradients too."""
    args, kwargs = trees.replace(
        (args, kwargs), torch.Tensor, lambda t: t.clone().requires_grad_(t.is_floating_point())
    )
    model.zero_grad()
    outputs = trees.leaves(model(*args, **kwargs), torch.Tensor)
    generator = torch.Generator().manual_seed(0)
    loss = sum((out * torch.randn(out.shape, generator=generator)).sum() for out in outputs)
    loss.backward()
    return (
        {f"output {n}": out for n, out in enumerate(outputs)}
        | {f"input {n}": t.grad for n, t in enumerate(trees.leaves((args, kwargs), torch.Tensor))}
        | {name: parameter.grad for name, parameter in model.named_parameters()}
    )


def assert_same(plain, fused, *args, tolerance=1e-4, **kwargs):
    """Outputs and all gradients agree, and so do the outputs without gradients."""
    expected = outputs_and_gradients(plain, *args, **kwargs)
    found = outputs_and_gradients(fused, *args, **kwargs)
    assert is_fused(found["output 0"])
    for name in expected:
        assert_near(found[name], expected[name], tolerance, name)
    with torch.no_grad():
        for number, output in enumerate(trees.leaves(fused(*args, **kwargs), torch.Tensor)):
            assert_near(output, expected[f"output {number}"], tolerance, "without gradients")
