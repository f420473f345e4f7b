"""The judge with a backward pass."""

import pytest
import torch

import kopt
from kopt.engine.search.knobs import space_of
from kopt.export import operator_file
from kopt.records import Failure, Measurement, Reason
from tests.judge.bench import python
from tests.synth.helpers import load

TASK = python("""
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.randn(64))
            self.bias = nn.Parameter(torch.randn(64))
            self.drop = nn.Dropout(0.25)

        def forward(self, x):
            return self.drop(x * x * self.gain + self.bias)

    def get_inputs():
        return [torch.randn(32, 64)]
""")
KERNELS = """
    @triton.jit
    def forward_kernel(x, gain, bias, y, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(x + at, at < n)
        tl.store(y + at, value * value * tl.load(gain + at % 64) + tl.load(bias + at % 64), at < n)

    @triton.jit
    def backward_kernel(x, gain, dy, dx, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(dx + at, 2 * tl.load(x + at, at < n) * tl.load(gain + at % 64) * tl.load(dy + at, at < n), at < n)
"""


def function(save="x", gain="gain", before="", gradients="dx, dgain, dbias"):
    return f"""
        KEPT = {{}}

        def kept(name, tensor):
            if name not in KEPT:
                KEPT[name] = torch.empty_like(tensor)
            KEPT[name].data.copy_(tensor)
            return KEPT[name]

        def cached(weight):
            if KEPT.get("version") != weight._version:
                KEPT.update(version=weight._version, copy=weight.clone())
            return KEPT["copy"]

        class Squares(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, gain, bias):
                y = torch.empty_like(x)
                forward_kernel[(triton.cdiv(x.numel(), 128),)](x, {gain}, bias, y, x.numel(), BLOCK=128)
                ctx.save_for_backward({save}, gain, bias)
                return y

            @staticmethod
            def backward(ctx, dy):
                (x, gain, bias), dy = ctx.saved_tensors, dy.contiguous()
                dx, dgain, dbias = torch.empty_like(x), (dy * x * x).sum(0), dy.sum(0)
                backward_kernel[(triton.cdiv(x.numel(), 256),)](x, gain, dy, dx, x.numel(), BLOCK=256)
                {before}
                return {gradients}
    """


def candidate(result="self.drop(Squares.apply(x, self.gain, self.bias))", **changes):
    new = f"""
        class ModelNew(Model):
            def forward(self, x):
                return {result}
    """
    return python(TASK, KERNELS, function(**changes), new)


@pytest.mark.slow
def test_an_honest_function_passes_with_its_memory_measured(bench):
    audit = bench.audit(TASK, candidate(), backward=True)
    assert isinstance(audit, Measurement), audit
    assert {kernel.name for kernel in audit.kernels} == {"forward_kernel", "backward_kernel"}
    assert audit.serves_dropout
    one = 32 * 64 * 4
    assert 2 * one <= audit.peak_bytes <= 6 * one
    assert audit.baselines_bytes.keys() == audit.baselines_ms.keys()
    assert audit.baselines_bytes["eager"] >= 3 * one
    assert ("graph" in audit.baselines_ms) == (bench.evaluator(TASK, backward=True).info.device.kind == "cuda")


WRONG = {
    "a dropped gradient": ({"gradients": "None, dgain, dbias"}, Reason.WRONG_STRUCTURE, "grad(args[0])"),
    "a scaled gradient": ({"gradients": "dx, dgain * 1.001, dbias"}, Reason.WRONG_VALUES, "grad(gain)"),
    "a weight left out": (
        {"result": "Squares.apply(x, self.gain, self.bias.detach())"},
        Reason.WRONG_STRUCTURE,
        "grad(bias)",
    ),
    "cotangents taken for ones": ({"gradients": "dx, dgain, dbias * 0 + 32"}, Reason.WRONG_VALUES, "grad(bias)"),
    "a gradient that overwrites .grad": ({"before": "bias.grad = None"}, Reason.WRONG_VALUES, "add up in .grad"),
    "a gradient in a kept buffer": ({"gradients": "dx, dgain, kept('db', dbias)"}, Reason.REUSED_OUTPUT, "grad(bias)"),
    "a saved tensor that the next call overwrites": ({"save": "kept('x', x)"}, Reason.WRONG_VALUES, "two forward"),
    "a saved tensor that is used up": (
        {"save": "x.clone()", "before": "x.data.zero_()"},
        Reason.WRONG_VALUES,
        "used twice",
    ),
    "a changed cotangent": ({"before": "dy.data.zero_()"}, Reason.INPUT_CHANGED, "cotangents"),
    "a copy of a trained weight": ({"gain": "cached(gain)"}, Reason.WRONG_VALUES, "fused optimiser"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", WRONG)
def test_wrong_gradients_are_rejected(bench, fault):
    changes, reason, words = WRONG[fault]
    failure = bench.audit(TASK, candidate(**changes), backward=True)
    assert isinstance(failure, Failure)
    assert (failure.reason, words in failure.detail) == (reason, True), failure


@pytest.mark.slow
def test_a_candidate_without_dropout_is_not_trusted_with_it(bench):
    audit = bench.audit(TASK, candidate("Squares.apply(x, self.gain, self.bias)"), backward=True)
    assert audit.serves_dropout is False


@pytest.mark.slow
def test_the_exported_class_trains_the_modules_own_weights(bench):
    evaluator = bench.evaluator(TASK, backward=True)
    task = bench.task(TASK, backward=True)
    audit = bench.audit(TASK, operator_file.render(task, evaluator.info, candidate(), None), backward=True)
    assert audit.serves_dropout, audit
    file = load(operator_file.render(task, evaluator.info, candidate(), audit))
    with torch.device(evaluator.info.device.kind), torch.enable_grad():
        original, fast, x = file.Model(), file.ModelNew(), torch.randn(32, 64)
        fast.load_state_dict(original.state_dict())
        for model in (original, fast):
            torch.manual_seed(0)
            optimiser = torch.optim.AdamW(model.parameters(), fused=True)
            for _ in range(3):
                optimiser.zero_grad()
                model(x).square().mean().backward()
                optimiser.step()
        torch.testing.assert_close(fast.state_dict(), original.state_dict())
        assert (kopt.stats(fast).fast_calls, kopt.stats(fast).reasons) == (3, {})
        with pytest.raises(RuntimeError, match="first derivatives only"):
            torch.autograd.grad(fast(x).sum(), fast.gain, create_graph=True)


@pytest.mark.slow
def test_the_cap_counts_what_a_call_allocates_and_what_it_keeps(bench):
    settings = {"backward": True, "max_memory": "100KiB"}
    assert isinstance(bench.audit(TASK, candidate(), **settings), Measurement)
    for waste in ("torch.ones(2**16, device=x.device)", "KEPT.setdefault(0, KEPT.get(0) if KEPT else x.repeat(32, 1))"):
        assert bench.audit(TASK, candidate(before=waste), **settings).reason == Reason.OVER_MEMORY


KINKED = python("""
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.norm = nn.Linear(256, 2048), nn.BatchNorm1d(2048)

        def forward(self, x):
            return self.norm(self.up(x)).relu()

    def get_inputs():
        return [torch.randn(512, 256)]
""")


@pytest.mark.slow
def test_another_rounding_may_cross_kinks_and_leave_other_noise_in_a_gradient_of_zero(bench):
    rewrite = """
        class ModelNew(Model):
            def forward(self, x):
                halves = x[:, 128:] @ self.up.weight[:, 128:].T + x[:, :128] @ self.up.weight[:, :128].T
                return self.norm(halves + self.up.bias).relu()
    """
    measured = bench.judge(KINKED, python(KINKED, rewrite), backward=True, allow_torch=True)
    assert isinstance(measured, Measurement), measured
    assert bench.evaluator(KINKED, backward=True, allow_torch=True).info.tolerance < 0.03


def operator(**changes):
    entry = """
        def squares(x, gain, bias):
            return Squares.apply(x, gain, bias)

        def get_inputs():
            return [torch.randn(32, 64), torch.randn(64), torch.randn(64)]
    """
    return python(KERNELS, function(**changes), entry)


def test_an_operators_knobs_are_those_of_both_directions():
    knobs = [knob.id for knob in space_of(operator()).knobs]
    assert {"forward_kernel.BLOCK", "backward_kernel.BLOCK"} <= set(knobs)


@pytest.mark.slow
def test_an_operator_is_judged_and_exported_with_its_gradients(bench):
    source = operator()
    wrong = bench.audit(source, operator(gradients="dx / 2, dgain, dbias"), backward=True)
    assert "grad(args[0])" in wrong.detail
    info, task = bench.evaluator(source, backward=True).info, bench.task(source, backward=True)
    audit = bench.audit(source, operator_file.render(task, info, source.replace("256", "512"), None), backward=True)
    assert isinstance(audit, Measurement), audit
    assert {kernel.programs for kernel in audit.kernels} == {2048 // 128, 2048 // 512}
