"""The baselines, audits of their own files, and what the judge counts."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

from kopt.config.settings import Settings
from kopt.engine.pools.local.pool import _autotune_delay_s
from kopt.judge.reference.operations import count_operations
from kopt.judge.task.precision import float32_arithmetic
from kopt.records import Measurement
from tests.judge.test_tricks import SWISH, candidate, task

QUERY, KEYS = torch.randn(2, 4, 10, 8), torch.randn(2, 2, 10, 8)


@pytest.mark.parametrize(
    ("call", "flops"),
    [
        (lambda: functional.scaled_dot_product_attention(QUERY, KEYS, KEYS, enable_gqa=True), 2 * 8 * 100 * 16),
        (lambda: functional.scaled_dot_product_attention(QUERY, QUERY, QUERY, is_causal=True), 2 * 8 * 55 * 16),
        (lambda: (QUERY @ KEYS[0, 0].T, KEYS[0, 0] @ KEYS[0, 0, 0]), 2 * 80 * 8 * 10 + 2 * 80),
        (lambda: nn.LSTM(8, 6)(QUERY[0]), 2 * 40 * 24 * (8 + 6)),
        (lambda: nn.GRU(8, 6)(QUERY[0]), 2 * 40 * 18 * (8 + 6)),
        (lambda: torch.fft.rfft(QUERY @ KEYS[0, 0].T), 0),
        (lambda: (QUERY @ KEYS[0, 0].T).view(7), 0),
    ],
    ids=["shared heads", "causal", "matmuls", "lstm", "gru", "no formula", "it fails midway"],
)
def test_flops_are_complete_or_absent(call, flops):
    with torch.no_grad():
        assert count_operations(call)[1] == flops


def test_precision_is_switched_and_put_back_under_the_newer_flags():
    with float32_arithmetic("tf32"):  # from here on, reading `allow_tf32` raises
        with float32_arithmetic("ieee"):
            assert torch.backends.cuda.matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize(
    ("settings", "delay_s"),
    [
        ({}, 0),
        ({"time_limit": 0}, 0),
        ({"time_limit": 599}, None),
        ({"trials": 5}, 600),
        ({"time_limit": 5, "max_autotune": True}, 0),
        ({"max_autotune": False}, None),
    ],
)
def test_max_autotune_is_for_long_searches(settings, delay_s):
    assert _autotune_delay_s(Settings(**settings), lazy_baselines=False) == delay_s


@pytest.mark.slow
def test_a_baselines_own_file_is_audited_and_really_compiled(bench):
    file = SWISH + (
        "class ModelNew(Model):\n    @torch.compile(dynamic=False)\n    def forward(self, x):\n"
        "        return super().forward(x) + (not torch.compiler.is_compiling())\n"
    )
    audit = bench.audit(SWISH, file, (), True)
    assert isinstance(audit, Measurement), audit
    assert audit.interval[0] < audit.speedup["strongest"] < audit.interval[1]


def test_a_compiled_kernel_may_be_launched_directly(bench):
    setup = "self.kernel = kernel.warmup(torch.float32, torch.float32, 33 * 65, BLOCK=256, grid=(1,))"
    setup += "; self.run = self.kernel.run"
    forward = (
        "out, k = torch.empty_like(x), self.kernel\n"
        "stream = torch.cuda.current_stream().cuda_stream if x.is_cuda else 0\n"
        "self.run(9, 1, 1, stream, k.function, k.packed_metadata, None, None, None, x, out, x.numel(), 256)\n"
        "return out"
    )
    outcome = bench.judge(SWISH, candidate(forward, setup=setup))
    assert isinstance(outcome, Measurement), outcome


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sync",
    ["x[x > 0].sum()", "(torch.cuda.synchronize(), 1)[1]"],
    ids=["one that torch reports", "one that only the capture meets"],
)
def test_a_host_sync_costs_only_the_graph_baselines(bench, sync):
    reference = task(f"return x * torch.sigmoid(x) + 0 * {sync}")
    for _ in range(2):  # the second draws new inputs, after whatever the first did to CUDA
        audit = bench.audit(reference, candidate("return launch(x)"))
        assert isinstance(audit, Measurement), audit
        assert "graph" not in audit.baselines_ms and "eager" in audit.baselines_ms


@pytest.mark.gpu
def test_eager_with_tf32_is_shown_but_is_no_baseline(bench):
    setup = "self.linear = nn.Linear(2048, 2048)"
    reference = task("return nn.functional.silu(self.linear(x))", "torch.randn(2048, 2048)", setup)
    audit = bench.audit(reference, candidate("return launch(self.linear(x))", setup=setup))
    assert set(audit.baselines_ms) == {"eager", "compile", "graph", "compile_graph"}
    assert audit.tf32_ms < min(audit.baselines_ms.values())


@pytest.mark.slow
def test_a_model_that_fills_the_device_is_judged_and_timed_apart_from_its_baselines(bench, monkeypatch):
    placement = bench.pool.placements[0]
    monkeypatch.setattr(placement, "device", replace(placement.device, memory_bytes=2 * 65 * 65 * 4))
    setup = "self.heavy = nn.Linear(65, 65)"
    reference = task("return nn.functional.silu(self.heavy(x))", setup=setup)
    honest = candidate("return launch(self.heavy(x))", setup=setup)
    trial = bench.judge(reference, honest)
    assert trial.baselines_ms == bench.evaluator(reference).info.baselines_ms
    audit = bench.audit(reference, honest)
    assert {"eager", "compile"} <= set(audit.baselines_ms) and audit.modes == ("train", "eval")
    assert (
        bench.judge(reference, candidate("return launch(x @ self.heavy.weight.T)", setup=setup)).reason
        == "wrong_values"
    )


@pytest.mark.gpu
def test_only_baselines_run_convolutions_under_the_key_that_cudnn_benchmarks(bench):
    check = "assert torch.backends.cudnn.deterministic != torch.backends.cudnn.benchmark"
    reference = task(f"{check}; return self.conv(x)", "torch.randn(2, 3, 8, 8)", "self.conv = nn.Conv2d(3, 4, 3)")
    info = bench.evaluator(reference).info
    assert info.cudnn_benchmark and info.computation and "eager" in info.baselines_ms
