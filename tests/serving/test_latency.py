import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import rowmill as rm
from rowmill.recipes.serving.latency_report import summarize


class Probe(nn.Module):
    """Records each call, and advances a made-up clock by a millisecond more each time."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 1)
        self.frozen = nn.Dropout().eval()
        self.calls = []
        self.now = 0.0

    def forward(self, x, extra=None):
        out = self.linear(x["x"] if isinstance(x, dict) else x)
        state = (self.training, out.requires_grad, torch.get_num_threads(), out.dtype, len(out))
        self.calls.append((x, extra, state))
        self.now += len(self.calls) / 1000
        return out


def floats(size):
    return torch.randn(size, 2)


def test_figures_cover_the_timed_calls_only(monkeypatch):
    model = Probe()
    clock = SimpleNamespace(perf_counter=lambda: model.now)
    monkeypatch.setattr("rowmill.recipes.serving.latency.time", clock)

    def slow_inputs(size):
        model.now += 5
        return floats(size)

    (result,) = rm.latency(model, slow_inputs, batch_sizes=[4], iterations=100, warmup=10).results
    assert result == pytest.approx(
        {
            "precision": "fp32",
            "threads": torch.get_num_threads(),
            "batch_size": 4,
            "iterations": 100,
            "mean_ms": 60.5,
            "std_ms": (9999 / 12) ** 0.5,
            "max_ms": 110,
            "p50_ms": 60,
            "p90_ms": 100,
            "p95_ms": 105,
            "p99_ms": 109,
            "throughput": 4 / 0.0605,
        }
    )
    assert len({tuple(x.flatten().tolist()) for x, *_ in model.calls}) == 110


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=300))
def test_a_percentile_is_the_least_time_that_covers_its_share(times):
    figures = summarize(np.array(times) / 1e3, 1)
    for p in (50, 90, 95, 99):
        least = min(t for t in times if 100 * sum(u <= t for u in times) >= p * len(times))
        assert figures[f"p{p}_ms"] == pytest.approx(least)


def test_each_setting_is_in_force_and_nothing_stays_changed():
    model, threads = Probe(), torch.get_num_threads()
    settings = {"batch_sizes": [3, 1], "threads": [2, 1], "precisions": ["fp32", "bf16"]}
    report = rm.latency(model, floats, iterations=1, warmup=0, **settings)
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
    assert len(report.results) == 8
    assert [state for *_, state in model.calls] == [
        (False, False, r["threads"], dtypes[r["precision"]], r["batch_size"])
        for r in report.results
    ]
    with pytest.raises(RuntimeError, match="shapes"):
        rm.latency(model, lambda size: torch.ones(size, 5), threads=[threads + 1])
    assert (model.training, model.frozen.training, torch.get_num_threads()) == (
        True,
        False,
        threads,
    )


def test_settings_take_turns_and_so_share_a_drift(monkeypatch):
    model = Probe()
    clock = SimpleNamespace(perf_counter=lambda: model.now)
    monkeypatch.setattr("rowmill.recipes.serving.latency.time", clock)
    first, second = rm.latency(model, floats, batch_sizes=[1, 2], iterations=450, warmup=30).results
    sizes = [len(x) for x, *_ in model.calls]
    assert sizes == [size for turn in (230, 220, 70) for size in (1, 2) for _ in range(turn)]
    assert (first["iterations"], first["max_ms"]) == (450, pytest.approx(970))
    assert (second["iterations"], second["max_ms"]) == (450, pytest.approx(1040))


def test_a_tuple_is_the_arguments_and_a_dict_is_one():
    model = Probe()
    rm.latency(model, lambda n: ({"x": floats(n)}, "more"), batch_sizes=[1], iterations=1, warmup=0)
    rm.latency(model, lambda n: {"x": floats(n)}, batch_sizes=[1], iterations=1, warmup=0)
    assert [(list(x), extra) for x, extra, _ in model.calls] == [(["x"], "more"), (["x"], None)]


def test_large_inputs_are_reused_within_a_memory_budget(monkeypatch):
    monkeypatch.setattr("rowmill.recipes.serving.latency._INPUT_BYTES", 24)
    model = Probe()
    rm.latency(model, lambda n: {"x": floats(n)}, batch_sizes=[1], iterations=9, warmup=0)
    assert (len(model.calls), len({id(x) for x, *_ in model.calls})) == (9, 3)


def test_table_json_csv_and_plot_agree(tmp_path):
    report = rm.latency(nn.Linear(2, 1), floats, iterations=5, warmup=1)
    assert json.loads(report.to_json()) == {"results": report.results}
    report.write_csv(tmp_path / "a.csv")
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert rows == [{name: str(value) for name, value in r.items()} for r in report.results]
    header, *lines, _ = map(str.split, str(report).splitlines())
    shown = [dict(zip(header, line, strict=True)) for line in lines]
    assert [(int(row["batch"]), float(row["p99"])) for row in shown] == [
        (r["batch_size"], round(r["p99_ms"], 3)) for r in report.results
    ]
    report.plot(tmp_path / "a.svg")
    assert f"fp32, {torch.get_num_threads()} thread(s)" in (tmp_path / "a.svg").read_text()
    with pytest.raises(ValueError, match=r"must end in \.png"):
        report.plot(tmp_path / "a")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_sizes": [1, 0]}, ValueError, "batch_sizes takes whole numbers of at least 1"),
        ({"batch_sizes": []}, ValueError, "one or more"),
        ({"threads": 2}, ValueError, "threads must be a list"),
        ({"iterations": 1.5}, ValueError, "iterations takes whole numbers"),
        ({"warmup": -1}, ValueError, "at least 0"),
        ({"precisions": ["fp8"]}, ValueError, "'fp8'; use fp32, bf16, int8, int4, int2"),
        ({"inputs": torch.ones(1, 2)}, TypeError, "a function from a batch size"),
        ({"model": len}, TypeError, "torch.nn.Module"),
        ({"model": nn.Linear(2, 1, device="meta")}, ValueError, "is on meta"),
        ({"model": nn.Linear(2, 1).half(), "precisions": ["fp32"]}, ValueError, "this fp16 model"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        rm.latency(**{"model": nn.Linear(2, 1), "inputs": floats, **options})


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_integer_precisions_time_a_quantised_copy(bits):
    model, seen = nn.Sequential(nn.EmbeddingBag(10, 8), nn.Linear(8, 1)), []
    model.register_forward_pre_hook(lambda module, _: seen.append(module[0].weight))
    quick = {"inputs": lambda n: torch.randint(10, (n, 3)), "iterations": 1, "warmup": 0}
    report = rm.latency(model, batch_sizes=[2], precisions=[f"int{bits}", "fp32"], **quick)
    assert [r["precision"] for r in report.results] == [f"int{bits}", "fp32"]
    assert [weight.shape[1] for weight in seen] == [bits + (8 if bits == 8 else 4), 8]
    assert seen[1] is model[0].weight
    small = rm.quantize(model, bits)
    assert rm.latency(small, **quick).results[0]["precision"] == f"int{bits}"
    with pytest.raises(ValueError, match=f"this int{bits} model cannot run at precision 'fp32'"):
        rm.latency(small, precisions=["fp32"], **quick)
