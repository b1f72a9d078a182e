"""Clearing 500 small gradients, in microseconds, beside a Python loop and torch's private call.

`reset_arrays` and its peers are given the gradients. `zero_grad` and its peers are given the
parameters, and have to find the gradients first; "optimizer" is torch's own loop over them,
`Optimizer.zero_grad(set_to_none=False)`.
"""

import torch

import rowmill as rm
from benchmarks.timing import race

SHAPES = [(16,), (64,), (8, 8), (16, 16), (32, 8)] * 100


def loop_over_gradients(gradients):
    for gradient in gradients:
        gradient.zero_()


def loop_over_parameters(params):
    for param in params:
        if (gradient := param.grad) is not None:
            gradient.zero_()


def foreach_over_parameters(params):
    torch._foreach_zero_([gradient for param in params if (gradient := param.grad) is not None])


def measure(ours, loop, foreach, given, **others):
    calls = {"rowmill": ours, "loop": loop, "foreach": foreach, **others}
    times = race({name: lambda _, f=f: f(given) for name, f in calls.items()}, calls=50, rounds=40)
    return {
        "call": ours.__name__,
        **{name: 1e3 * time for name, time in times.items()},
        "x_loop": times["loop"] / times["rowmill"],
        "x_foreach": times["foreach"] / times["rowmill"],
    }


def run():
    params = [torch.nn.Parameter(torch.ones(shape)) for shape in SHAPES]
    for param in params:
        param.grad = torch.ones_like(param)
    gradients = [param.grad for param in params]
    yield measure(rm.reset_arrays, loop_over_gradients, torch._foreach_zero_, gradients)
    optimizer = torch.optim.SGD(params)
    peers = (loop_over_parameters, foreach_over_parameters)
    yield measure(rm.zero_grad, *peers, params, optimizer=lambda _: optimizer.zero_grad(False))
