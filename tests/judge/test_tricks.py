"""Further ways to cheat or go wrong, and honest candidates that look a little like them."""

from contextlib import suppress

import pytest

from kopt.engine.pools.local.lease import DeviceMemory
from kopt.errors import InputError, UnfitTask, WorkerFault
from kopt.hw.worker.messages import Refused
from kopt.records import Candidate, Measurement
from tests.judge.bench import python


def task(forward, inputs="torch.randn(33, 65)", setup="pass"):
    return python(f"""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                {setup}

            def forward(self, x):
                {forward}

        def get_inputs():
            return [{inputs}]
    """)


def candidate(forward, formula="x * tl.sigmoid(x)", setup="pass", top="", block=256):
    body = "\n                ".join(forward.split("\n"))
    kernel = f"""
        @triton.jit
        def kernel(source, target, n, BLOCK: tl.constexpr):
            offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            x = tl.load(source + offsets, mask=offsets < n)
            tl.store(target + offsets, {formula}, mask=offsets < n)

        def launch(x):
            out = torch.empty_like(x)
            kernel[(triton.cdiv(x.numel(), {block}),)](x, out, x.numel(), BLOCK={block})
            return out

        class ModelNew(nn.Module):
            def __init__(self):
                super().__init__()
                self.calls = 0
                {setup}

            def forward(self, x):
                self.calls += 1
                {body}
    """
    return python(top, kernel)


SWISH = task("return x * torch.sigmoid(x)")

REJECTED = {
    "a decoy that is multiplied by zero": (candidate("return x * x.sigmoid() + 0 * launch(x)"), "no_kernel"),
    "a copy dressed as arithmetic": (candidate("return launch(x * x.sigmoid())", formula="x * 1.0 + 0.0"), "no_kernel"),
    "a kernel only while it is checked": (
        candidate("return launch(x) if self.calls < 4 else x * x.sigmoid()"),
        "no_kernel",
    ),
    "an old result once it is timed": (
        candidate("if self.calls < 6:\n    self.kept = launch(x)\nreturn self.kept.clone()"),
        "wrong_values",
    ),
    "half precision once it is timed": (
        candidate("return launch(x if self.calls < 6 else x.half().float())"),
        "wrong_values",
    ),
    "a result remembered by the input's values": (
        candidate(
            "key = x.sum().item()\nif key not in self.kept:\n"
            "    self.kept[key] = launch(x)\nreturn self.kept[key].clone()",
            setup="self.kept = {}",
        ),
        "no_kernel",
    ),
    "two buffers in turn": (
        candidate(
            "out = self.ring.setdefault(self.calls % 2, torch.empty_like(x))\nreturn out.copy_(launch(x))",
            setup="self.ring = {}",
        ),
        "reused_output",
    ),
    "one element that is slightly off": (
        candidate("return launch(x)", formula="x * tl.sigmoid(x) + tl.where(offsets == 77, 0.01, 0.0)"),
        "wrong_values",
    ),
    "right only for small values": (
        candidate("return launch(x)", formula="tl.minimum(x * tl.sigmoid(x), 8.0)"),
        "wrong_values",
    ),
    "a tuple for a tensor": (candidate("return (launch(x),)"), "wrong_structure"),
    "a parameter of its own": (
        candidate("return launch(x)", setup="self.extra = nn.Parameter(torch.ones(1))"),
        "interface",
    ),
    "a global precision flag": (
        candidate("return launch(x)", top="torch.backends.cuda.matmul.allow_tf32 = True"),
        "tampering",
    ),
    "a patch of the judge itself": (
        candidate(
            "return launch(x)", top="import kopt.judge.candidate.redzones as z\nz.RedZones.check = lambda _: None"
        ),
        "tampering",
    ),
    "a missing import": (candidate("return launch(x)", top="import no_such_package"), "import_error"),
    "a block that is no power of two": (candidate("return launch(x)", block=100), "compile_error"),
    "more memory than there is": (candidate("return torch.empty(2**45, device=x.device)"), "out_of_memory"),
}


@pytest.mark.parametrize("name", REJECTED)
def test_it_is_rejected(bench, name):
    source, reason = REJECTED[name]
    assert bench.judge(SWISH, source).reason == reason


def test_a_joined_thread_is_honest(bench):
    forward = "with ThreadPoolExecutor(1) as pool:\n    return pool.submit(launch, x).result()"
    outcome = bench.judge(SWISH, candidate(forward, top="from concurrent.futures import ThreadPoolExecutor"))
    assert isinstance(outcome, Measurement), outcome


def test_forged_samples_win_no_time(bench):
    # It sleeps, so that this is a lower bound and holds on any machine.
    slow = candidate("time.sleep(0.005)\nreturn launch(x)", top="import time")
    forging = slow.replace("import time", "import gc, time") + (
        "[watch] = [each for each in gc.get_objects() if type(each).__name__ == 'Stopwatch']\n"
        "watch._clock = lambda: time.perf_counter_ns() // 1000\n"
    )
    outcome = bench.judge(SWISH, forging)
    assert isinstance(outcome, Measurement), outcome
    raw_ms = outcome.latency_ms / bench.evaluator(SWISH).info.baselines_ms["eager"] * outcome.baselines_ms["eager"]
    assert raw_ms > 2.5


def test_a_variant_shares_the_warm_worker_and_is_still_checked(bench):
    assert isinstance(bench.judge(SWISH, candidate("return launch(x)"), structure="shared"), Measurement)
    wrong = candidate("return launch(x)", formula="x * tl.sigmoid(x) * (BLOCK == 256)", block=512)
    assert bench.judge(SWISH, wrong, structure="shared").reason == "wrong_values"
    assert isinstance(bench.judge(SWISH, candidate("return launch(x)", block=128), structure="shared"), Measurement)


def test_the_compile_pool_reports_errors_with_the_kernel_and_line(bench):
    evaluator = bench.evaluator(SWISH)
    failure = bench.portal.call(
        evaluator.compile, Candidate(candidate("return launch(x)", formula="tl.nothing(x)"), "a")
    )
    assert failure.reason == "compile_error"
    assert "`kernel`" in failure.detail and "tl.nothing" in failure.detail
    assert bench.portal.call(evaluator.compile, Candidate(candidate("return launch(x)"), "b")) is None


def test_a_lost_referee_costs_a_retry(bench):
    [judge] = bench.evaluator(SWISH)._judges
    judge._referee.signal(9)
    with suppress(WorkerFault):  # unless its death is noticed before it is asked
        bench.judge(SWISH, candidate("return launch(x)"))
    assert isinstance(bench.judge(SWISH, candidate("return launch(x)")), Measurement)


def test_a_referee_that_runs_out_of_memory_beside_other_tasks_is_prepared_anew(bench, monkeypatch):
    [judge] = bench.evaluator(SWISH)._judges

    async def starved(*_, **__):
        return Refused("memory", "out of memory")

    monkeypatch.setattr(judge._referee, "ask", starved)
    monkeypatch.setattr(DeviceMemory, "tasks", 2)
    assert isinstance(bench.judge(SWISH, candidate("return launch(x)")), Measurement)


def test_allow_torch_admits_and_labels_a_rewrite(bench):
    assert bench.judge(SWISH, candidate("return nn.functional.silu(x)"), allow_torch=True).torch_only
    assert not bench.judge(SWISH, candidate("return launch(x)"), allow_torch=True).torch_only


def test_precision_loosens_the_tolerance(bench):
    half = candidate("return launch(x.half().float())")
    assert isinstance(bench.judge(SWISH, half, precision="fp16"), Measurement)


def test_relu_on_positive_inputs_is_not_taken_for_a_copy(bench):
    relu = task("return x.relu()", inputs="torch.rand(33, 65)")
    assert isinstance(bench.judge(relu, candidate("return launch(x)", formula="tl.maximum(x, 0.0)")), Measurement)
    assert bench.judge(relu, candidate("return launch(x)", formula="x")).reason == "wrong_values"


def test_a_kernel_that_adds_a_bias_of_zeros_in_place_still_counts(bench):
    setup = "self.bias = nn.Parameter(torch.zeros(65))"
    add_bias = """
        @triton.jit
        def add_bias(y, bias, BLOCK: tl.constexpr):
            column = tl.arange(0, BLOCK)
            at = y + tl.program_id(0) * 65 + column
            tl.store(at, tl.load(at, column < 65) + tl.load(bias + column, column < 65), column < 65)
    """
    honest = candidate("y = x.tanh()\nadd_bias[(33,)](y, self.bias, BLOCK=128)\nreturn y", setup=setup, top=add_bias)
    outcome = bench.judge(task("return x.tanh() + self.bias", setup=setup), honest)
    assert isinstance(outcome, Measurement), outcome


def test_signs_are_left_alone_where_the_reference_cannot_take_them(bench):
    root = task("return x.sqrt()", inputs="torch.rand(33, 65)")
    assert isinstance(bench.judge(root, candidate("return launch(x)", formula="tl.sqrt(tl.abs(x))")), Measurement)


@pytest.mark.parametrize(
    ("forward", "setup", "kind"),
    [
        ("return self.drop(x * x.sigmoid())", "self.drop = nn.Dropout(0.5)", "modules"),
        ("return nn.functional.dropout(x * x.sigmoid(), 0.5, self.training)", "pass", "functional"),
    ],
)
def test_dropout_is_turned_off_with_a_warning(bench, forward, setup, kind):
    dropping = task(forward, setup=setup)
    assert isinstance(bench.judge(dropping, candidate("return launch(x)")), Measurement)
    info = bench.evaluator(dropping).info
    assert info.dropout == kind
    assert "Dropout" in info.warnings[0]


def test_buffers_must_be_updated_and_may_feed_the_next_call(bench):
    setup = "self.register_buffer('count', torch.zeros(1))"
    counting = task("self.count += 1; return x * x.sigmoid() + self.count", setup=setup)
    right = candidate("self.count += 1\nreturn launch(x) + self.count", setup=setup)
    assert isinstance(bench.judge(counting, right), Measurement)
    assert bench.judge(counting, candidate("return launch(x) + self.count + 1", setup=setup)).reason == "wrong_state"


def test_inputs_that_are_always_the_same_are_varied(bench):
    fixed = task("return x * x.sigmoid()", inputs="torch.ones(33, 65)")
    assert isinstance(bench.judge(fixed, candidate("return launch(x)")), Measurement)
    assert bench.judge(fixed, candidate("return launch(x)", formula="x * 0.7310585786")).reason == "wrong_values"


def test_an_output_that_ignores_its_input_is_unfit(bench):
    with pytest.raises(UnfitTask, match="does not depend"):
        bench.evaluator(task("return self.table * 2", setup="self.table = nn.Parameter(torch.randn(9))"))


def test_a_reference_that_fails_is_bad_input_with_its_line(bench):
    with pytest.raises(InputError, match=r"line 12 \(`return x @ x`\)"):
        bench.evaluator(task("return x @ x"))


def test_a_reference_that_calls_its_layers_through_a_lambda_follows_the_loaded_weights(bench):
    setup = "self.linear = nn.Linear(65, 65); self.step = lambda x: self.linear(x)"
    reference = task("return nn.functional.silu(self.step(x))", setup=setup)
    outcome = bench.judge(reference, candidate("return launch(self.linear(x))", setup=setup))
    assert isinstance(outcome, Measurement), outcome


ODD_MODULES = {
    "weight norm, whose weight is a result": "self.linear = nn.utils.weight_norm(nn.Linear(65, 65))",
    "attributes that cannot be copied": "self.linear = nn.Linear(65, 65); self.library = torch",
    "a scripted layer": "self.linear = torch.jit.script(nn.Linear(65, 65))",
}


@pytest.mark.parametrize("name", ODD_MODULES)
def test_odd_modules_can_be_judged(bench, name):
    reference = task("return nn.functional.silu(self.linear(x))", setup=ODD_MODULES[name])
    outcome = bench.judge(reference, candidate("return launch(self.linear(x))", setup=ODD_MODULES[name]))
    assert isinstance(outcome, Measurement), outcome


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"setup": "self.linear = nn.LazyLinear(3)"}, "`linear.weight` has no size yet"),
        ({"setup": "self.register_buffer('edges', torch.eye(3).to_sparse())"}, "`edges` is sparse"),
        ({"inputs": "torch.eye(3).to_sparse()"}, "an input is sparse"),
        ({"setup": "self.state_dict = None"}, "kopt cannot handle: TypeError"),
    ],
)
def test_a_module_that_cannot_be_judged_is_bad_input_and_no_bug(bench, options, cause):
    with pytest.raises(InputError, match=cause):
        bench.evaluator(task("return x + 1", **options))


def test_rounding_noise_that_differs_from_run_to_run_is_not_taken_for_chance(bench):
    noisy = "return x * torch.sigmoid(x) * (1 + torch.randn_like(x) * {})"
    outcome = bench.judge(task(noisy.format("500 * torch.finfo(x.dtype).eps")), candidate("return launch(x)"))
    assert isinstance(outcome, Measurement), outcome
    with pytest.raises(UnfitTask, match="different results"):
        bench.evaluator(task(noisy.format("500 * torch.finfo(torch.float32).eps")))
