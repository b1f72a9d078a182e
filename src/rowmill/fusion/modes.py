"""Torch's modes of running, under some of which a fused model must run as it is written."""

import operator

import torch

from rowmill.kernels.jit.checks import Probe
from rowmill.kernels.jit.interfaces import can_read_tensors
from rowmill.ops import backend, internals


def kernels_can_run() -> bool:
    return (
        backend.kernels_allowed()
        and can_read_tensors()
        and not internals.is_transformed()
        and not torch.is_autocast_enabled("cpu")
        and not internals.in_function_mode()
    )


# All that `kernels_can_run` reads, and whether gradients are on.
MODE_PROBES = [
    *backend.KERNEL_PROBES,
    *backend.AUTOGRAD_PROBES,
    (Probe.RESULT, torch.is_autocast_enabled, "cpu"),
    (Probe.RESULT, operator.call, internals.in_function_mode),
]
