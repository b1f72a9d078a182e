"""How long single requests to a module take, by batch size, precision and thread count."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import nn

import rowmill as rm
from rowmill.nn.access import table_modules
from rowmill.recipes.serving.latency_report import LatencyReport, Timing, summarize

_BITS = {"int8": 8, "int4": 4, "int2": 2}
_FLOATS = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}
_INPUT_BYTES = 256 << 20
# Settings take turns, so that drift in the machine's speed meets all alike. A few untimed requests
# start each turn, to wake the threads and fetch the dense weights again.
_TURN, _REWARM = 200, 20


def latency(
    model: nn.Module,
    inputs: Callable[[int], object],
    *,
    batch_sizes: Sequence[int] = (1, 4, 64),
    precisions: Sequence[str] | None = None,
    threads: Sequence[int] | None = None,
    iterations: int = 1000,
    warmup: int = 50,
) -> LatencyReport:
    """Time `iterations` requests, one after another, for each combination of the settings.

    The model runs in evaluation mode without gradients, and is left as it was.

    Args:
        model: Any module on the CPU.
        inputs: A function from a batch size to one request: the model's argument, or a tuple of
            them. It should return new values each time, because a repeated request finds its rows
            in the cache. Its own time does not count.
        batch_sizes: The numbers of samples in a request.
        precisions: By default the model runs as it is. "bf16" runs it under autocast, and "int8",
            "int4" and "int2" run a copy with quantised tables.
        threads: The thread counts. The default is torch's current one.
        iterations: The number of timed requests for each combination.
        warmup: The number of untimed requests before them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(inputs, nn.Module) or not callable(inputs):
        raise TypeError("inputs must be a function from a batch size to one request")
    batch_sizes = _counts("batch_sizes", batch_sizes)
    threads = _counts("threads", [torch.get_num_threads()] if threads is None else threads)
    _counts("iterations", [iterations])
    _counts("warmup", [warmup], least=0)
    stored = _stored_precision(model)
    precisions = _precisions([stored] if precisions is None else precisions, stored)
    settings = list(itertools.product(precisions, threads, batch_sizes))
    seconds = np.empty((len(settings), iterations))
    with _evaluating(model):
        served = {name: _at_precision(model, name, stored) for name in precisions}
        for first in range(0, iterations, _TURN):
            untimed = min(warmup, _REWARM) if first else warmup
            for (precision, count, size), row in zip(settings, seconds, strict=True):
                turn = row[first : first + _TURN]
                torch.set_num_threads(count)
                requests = _draw(inputs, size, untimed + len(turn))
                mixed = precision == "bf16" and stored != "bf16"
                with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
                    turn[:] = _time(served[precision], requests, untimed + len(turn))[untimed:]
    return LatencyReport(
        [
            {"precision": precision, "threads": count, "batch_size": size, **summarize(row, size)}
            for (precision, count, size), row in zip(settings, seconds, strict=True)
        ]
    )


def time_records(
    score: Callable[[Mapping[str, object]], object],
    records: Sequence[Mapping[str, object]],
    warmup: int,
) -> Timing:
    """Time a call of `score` for each of the records after the first `warmup`."""
    score(records[0])  # The first call builds what the others use.
    return summarize(_time(score, [(record,) for record in records], len(records))[warmup:], 1)


def _at_precision(model: nn.Module, precision: str, stored: str) -> nn.Module:
    if precision in _BITS and precision != stored:
        model = rm.quantize(model, _BITS[precision])
    rm.precompile(model)
    return model


def _stored_precision(model: nn.Module) -> str:
    """Name the precision of the model's quantised tables, or else of its largest weight."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.device.type != "cpu":
            raise ValueError(f"latency is measured on the CPU, and the model is on {tensor.device}")
    if bits := next((own.bits for _, own in table_modules(model) if own.bits), 0):
        return f"int{bits}"
    floats = (weight for weight in model.parameters() if weight.dtype in _FLOATS)
    largest = max(floats, key=torch.numel, default=None)
    return "fp32" if largest is None else _FLOATS[largest.dtype]


def _counts(name: str, values: Sequence[int], least: int = 1) -> list[int]:
    if isinstance(values, int | str) or not len(values):
        raise ValueError(f"{name} must be a list of one or more whole numbers, not {values!r}")
    for value in values:
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
            raise ValueError(f"{name} takes whole numbers of at least {least}, not {value!r}")
    return list(dict.fromkeys(map(int, values)))


def _precisions(names: Sequence[str], stored: str) -> list[str]:
    possible = [stored] if stored in _BITS else list(dict.fromkeys([stored, "bf16", *_BITS]))
    if isinstance(names, str) or not names:
        raise ValueError(f"precisions must be a list of one or more of {possible}, not {names!r}")
    for name in names:
        if name not in possible:
            raise ValueError(
                f"this {stored} model cannot run at precision {name!r}; use {', '.join(possible)}"
            )
    return list(dict.fromkeys(names))


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    threads = torch.get_num_threads()
    try:
        model.eval()
        yield
    finally:
        torch.set_num_threads(threads)
        for module, training in modes:
            module.training = training


def _draw(inputs: Callable[[int], object], batch_size: int, count: int) -> list[tuple[object, ...]]:
    """Make a request for each call, up to a memory budget that outgrows the caches."""
    requests: list[tuple[object, ...]] = []
    size = 0
    while len(requests) < count and size < _INPUT_BYTES:
        request = inputs(batch_size)
        requests.append(request if isinstance(request, tuple) else (request,))
        size += _bytes(request)
    return requests


def _bytes(value: object) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(_bytes, value))
    if isinstance(value, torch.Tensor) and value.layout != torch.strided:
        return 0
    return getattr(value, "nbytes", 0)


def _time(
    model: Callable[..., object], requests: list[tuple[object, ...]], count: int
) -> np.ndarray:
    seconds = np.empty(count)
    # Not inference mode: whatever a model caches there can never be trained with afterwards.
    with torch.no_grad():
        for number, request in zip(range(count), itertools.cycle(requests)):
            start = time.perf_counter()
            model(*request)
            seconds[number] = time.perf_counter() - start
    return seconds
