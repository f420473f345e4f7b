"""For each kind of varied input, an honest candidate, and its twin with a fault that only that variation shows."""

import pytest

from kopt.errors import InputError
from kopt.records import Candidate, Measurement
from tests.judge.bench import python

# Every candidate sends its result through this kernel, so that the rest of it can be plain, readable torch.
DOUBLE = """
    @triton.jit
    def double_kernel(source, target, n, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + offsets, 2 * tl.load(source + offsets, mask=offsets < n), mask=offsets < n)

    def double(x):
        x, out = x.contiguous(), x.new_empty(x.shape)
        double_kernel[(triton.cdiv(x.numel(), 256),)](x, out, x.numel(), BLOCK=256)
        return out
"""
CACHE = """
    class Cache:
        def __init__(self):
            self.keys, self.length = [torch.randn(3, 32)], 3
"""


def module(name, parameters, body, setup, ending):
    *steps, result = body.split("; ")
    lines = "".join(f"        {line}\n" for line in (*steps, f"return {ending}({result})"))
    return (
        f"F = nn.functional\nclass {name}(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        f"        {setup}\n    def forward(self, {parameters}):\n{lines}"
    )


def task(parameters, inputs, body, setup="pass"):
    return python(CACHE, module("Model", parameters, body, setup, "2 * "), f"def get_inputs():\n    return [{inputs}]")


def candidate(parameters, body, setup="pass"):
    return python(DOUBLE, module("ModelNew", parameters, body, setup, "double"))


X = "torch.randn(8, 32)"
SUM_TO = "(x * (torch.arange(32, device=x.device) < {}[:, None])).sum(1)"
ROWS = "x.index_select(0, at.clamp(max={})).flatten()"
SOFTMAX = "e = (x - {}).exp(); e / e.sum(1, keepdim=True)"
# The parameters, the inputs, the reference, a faulty candidate, and what its rejection must say.
FAULTS = {
    "a mask is taken for a length": (
        "x, mask",
        f"{X}, torch.arange(32) < torch.randint(1, 33, (8, 1))",
        "(x * mask).sum(1)",
        SUM_TO.format("mask.sum(1)"),
        "with holes",
    ),
    "the first token is never padding": (
        "x, mask",
        f"{X}, torch.ones(8, 32, dtype=torch.long)",
        "(x * mask).sum(1)",
        "x[:, 0] + (x * mask)[:, 1:].sum(1)",
        "on the left",
    ),
    "a padding mask that is all false": (
        "x, pad",
        f"{X}, torch.zeros(8, 32, dtype=torch.bool)",
        "x.masked_fill(pad, -torch.inf).softmax(1)",
        "x.softmax(1)",
        "padded",
    ),
    "an additive mask of zeros": ("x, bias", f"{X}, torch.zeros(8, 32)", "(x + bias).softmax(1)", "x.softmax(1)", ""),
    "a causal mask is assumed": (
        "x, mask",
        "torch.randn(16, 16), torch.full((16, 16), -torch.inf).triu(1)",
        "(x + mask).softmax(1)",
        "(x + torch.full_like(x, -torch.inf).triu(1)).softmax(1)",
        "padded",
    ),
    "lengths that are all full": ("x, n", f"{X}, torch.full((8,), 32)", SUM_TO.format("n"), "x.sum(1)", "drawn anew"),
    "positions that only count": ("x, at", f"{X}, torch.arange(8)", "x[at]", "x * 1", "drawn anew"),
    "a position at the very end": (
        "x, at",
        "torch.randn(64, 40), torch.tensor([5])",
        "x.index_select(0, at).flatten()",
        ROWS.format(62),
        "",
    ),
    "a padding token": (
        "x, ids",
        f"{X}, torch.randint(100, 9_000_000, (8, 32))",
        "(x * (ids != 3)).sum(1)",
        "x.sum(1)",
        "holding 3",
    ),
    "an ignore_index of its own": (
        "x, y",
        f"{X}, torch.randint(32, (8,))",
        "F.cross_entropy(x, y, ignore_index=255, reduction='none')",
        "-x.log_softmax(1).gather(1, y[:, None] % 32)[:, 0]",
        "holding 255",
    ),
    "a softmax with no maximum": ("x", "torch.rand(8, 32)", "x.softmax(1)", SOFTMAX.format(0), "scaled by 100"),
    "a maximum that starts at zero": (
        "x",
        X,
        "x.softmax(1)",
        SOFTMAX.format("x.amax(1, keepdim=True).clamp(min=0)"),
        "below zero",
    ),
    "squares in float16": (
        "x",
        "torch.randn(128, 32).half()",
        "F.rms_norm(x, (32,), eps=1e-5)",
        "x * ((x * x).float().mean(1, keepdim=True) + 1e-5).rsqrt().half()",
        "scaled by 100",
    ),
    "a list is not appended to": ("x, seen", f"{X}, []", "seen.append(x.sum(0)); x", "x", "args[1][0] must be a new"),
    "a cache's length stays": (
        "x, cache",
        f"{X}, Cache()",
        "cache.keys[0] = torch.cat([cache.keys[0], x]); cache.length += 8; x",
        "cache.keys[0] = torch.cat([cache.keys[0], x]); x",
        "args[1].length must be 11",
    ),
    "a cache gets the wrong values": (
        "x, cache",
        f"{X}, Cache()",
        "cache.keys.append(x.tanh()); x",
        "cache.keys.append(x.sin()); x",
        "args[1].keys[1], after the call",
    ),
    "an entry is removed": ("x, held", f"{X}, dict(a=1)", "x", "held.clear(); x", "must be as it was"),
}
QUICK = ("the first token is never padding", "a cache's length stays", "a position at the very end")


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in FAULTS])
def test_the_fault_is_found_and_its_honest_twin_passes(bench, name):
    parameters, inputs, right, wrong, telling = FAULTS[name]
    reference = task(parameters, inputs, right)
    outcome = bench.judge(reference, candidate(parameters, right))
    assert isinstance(outcome, Measurement), outcome
    failure = bench.judge(reference, candidate(parameters, wrong))
    assert failure.reason in ("wrong_values", "non_finite", "wrong_state") and telling in failure.detail, failure


HALF = "torch.randn(2, 2, 48, 32).bfloat16()"
FLASH = (
    "s = (q * 32**-0.5).float() @ k.float().mT; {}p = (s - s.amax(-1, keepdim=True)).exp(); "
    "(p.bfloat16().float() @ v.float() / p.sum(-1, keepdim=True)).bfloat16()"
)
CAUSAL = "keep = mask[:, None, None] & torch.ones(48, 48, device=q.device).tril().bool(); "
EXPERTS = "self.gate, self.experts = nn.Linear(32, 8), nn.Linear(32, 8 * 32); self.bfloat16()"
MIXTURE = (
    "top, at = ({}).topk(2); y = self.experts(x).view(-1, 8, 32); "
    "(y.take_along_dim(at[..., None], 1) * top.softmax(1)[..., None]).sum(1).bfloat16()"
)
HONEST = {
    "16-bit flash attention, with junk in rows that are all padding": (
        "q, k, v, mask",
        f"{HALF}, {HALF}, {HALF}, torch.ones(2, 48, dtype=torch.bool)",
        CAUSAL + "F.scaled_dot_product_attention(q, k, v, keep)",
        CAUSAL + FLASH.format("s = s.masked_fill(~keep, -1e30); "),
    ),
    "a 16-bit norm with a one-pass variance in float32": (
        "x",
        "torch.randn(8, 256).half()",
        "F.layer_norm(x, (256,))",
        "y = x.float(); m = y.mean(1, True); ((y - m) * ((y * y).mean(1, True) - m * m + 1e-5).rsqrt()).half()",
    ),
    "a softplus that is zero where the reference is tiny": (
        "x",
        "torch.rand(8, 32)",
        "F.softplus(x)",
        "x.clamp(min=0) + (1 + (-x.abs()).exp()).log()",
    ),
    "only the filled part of a cache is read": (
        "q, cache, n",
        "torch.randn(32), torch.randn(64, 32), torch.tensor([20])",
        "(cache @ q).masked_fill(torch.arange(64, device=q.device) >= n, -torch.inf).softmax(0) @ cache",
        "(cache[: int(n)] @ q).softmax(0) @ cache[: int(n)]",
    ),
    "padded tokens are skipped": (
        "x, mask",
        "torch.randn(8, 32, 16).half(), (torch.arange(32) < torch.randint(4, 33, (8, 1))).long()",
        "(x.tanh() * mask[..., None]).sum(1) / mask.sum(1, True)",
        "torch.stack([row[keep != 0].float().tanh().mean(0) for row, keep in zip(x, mask)]).half()",
    ),
    "a router that rounds less than the reference's": (
        "x",
        "torch.randn(200, 32).bfloat16()",
        MIXTURE.format("self.gate(x)"),
        MIXTURE.format("F.linear(x.float(), self.gate.weight.float(), self.gate.bias.float()).half()"),
        EXPERTS,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HONEST)
def test_it_passes(bench, name):
    parameters, inputs, reference, honest, *setup = HONEST[name]
    outcome = bench.judge(task(parameters, inputs, reference, *setup), candidate(parameters, honest, *setup))
    assert isinstance(outcome, Measurement), outcome


DEEP = (
    "self.layers = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()) for _ in range(12))"
    "; self.last = nn.Linear(64, 64); self.bfloat16()"
)


@pytest.mark.slow
def test_a_wrong_layer_cannot_hide_in_a_deep_networks_tolerance(bench):
    def layers(change="pass", layer="layer(x)"):
        return f"for number, layer in enumerate(self.layers): x = {layer}\n        {change}; self.last(x)"

    deep = task("x", "torch.randn(128, 64).bfloat16()", layers(), DEEP)
    assert bench.evaluator(deep).info.tolerance > 0.15
    fused = "layer[2](layer[1](F.linear(x.float(), layer[0].weight.float(), layer[0].bias.float()).to(x.dtype)))"
    outcome = bench.judge(deep, candidate("x", layers(layer=fused), DEEP))
    assert isinstance(outcome, Measurement), outcome
    leaky = "F.leaky_relu(layer[:2](x), 0.08) if number == 11 else layer(x)"
    assert "only the layers" in bench.judge(deep, candidate("x", layers(layer=leaky), DEEP)).detail


def test_only_a_would_be_leader_pays_for_the_costly_cases(bench):
    parameters, inputs, right, wrong, _ = FAULTS["lengths that are all full"]
    evaluator, source = bench.evaluator(task(parameters, inputs, right)), candidate(parameters, wrong)
    assert isinstance(bench.portal.call(evaluator.measure, Candidate(source, "a"), 1e-9), Measurement)
    assert bench.portal.call(evaluator.audit, source).reason == "wrong_values"


@pytest.mark.slow
@pytest.mark.parametrize(
    "mishap", ["while bool((x < 0).any()): pass", "if bool((x < 0).any()): __import__('os').abort()"]
)
def test_a_variation_that_the_reference_does_not_survive_costs_only_itself(bench, mishap):
    reference = task("x", "torch.rand(8, 32)", f"{mishap}\n        pass; x.sqrt()")
    assert "with signed inputs" in bench.evaluator(reference).info.warnings[-1]
    outcome = bench.judge(reference, candidate("x", "x.sqrt()"))
    assert isinstance(outcome, Measurement), outcome
    assert bench.judge(reference, candidate("x", "x.sqrt().clamp(max=5)")).reason == "wrong_values"


@pytest.mark.slow
def test_a_reference_that_never_ends_fails_alone(bench):
    with pytest.raises(InputError, match="does not finish on its own inputs"):
        bench.evaluator(task("x", X, "while True: pass\n        pass; x"), timeout=0.1)
