import pytest

from kopt.records import Measurement
from tests.judge.bench import python


def operator(
    mask=", mask=offsets < n", grid="triton.cdiv(n, 128)", name="scale", parameters="x, factor", formula="x * factor"
):
    return python(f"""
        @triton.jit
        def kernel(source, target, factor, n, BLOCK: tl.constexpr):
            offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            x = tl.load(source + offsets{mask})
            tl.store(target + offsets, {formula}{mask})

        def {name}({parameters}):
            out, n = torch.empty_like(x), x.numel()
            kernel[({grid},)](x, out, factor, n, BLOCK=128)
            return out

        if __name__ == "__main__":
            for length in (64, 4096, 100):
                x = torch.rand(length, device="cuda")
                assert torch.allclose(scale(x, 1.5), x * 1.5)
                torch.cuda.synchronize()
    """)


def test_the_arguments_come_from_the_calls_of_the_self_test(bench):
    info = bench.evaluator(operator()).info
    assert [(spec.shape, spec.value) for spec in info.inputs] == [((4096,), None), ((), "1.5")]
    assert [point.sizes["n0"] for point in info.workload.points] == [64, 4096, 100]
    assert list(info.baselines_ms) == ["original"]


def test_an_audit_covers_other_shapes(bench):
    audit = bench.portal.call(bench.evaluator(operator()).audit, operator(formula="factor * x"))
    assert audit.other_shapes == 2 and [point.shapes for point in audit.points] == [((64,),), ((4096,),), ((100,),)]


def test_a_candidate_must_handle_the_shapes_that_the_original_does(bench):
    failure = bench.judge(operator(), operator(mask="", grid="n // 128"))
    assert failure.reason == "non_finite"
    assert "other shapes" in failure.detail


@pytest.mark.parametrize("change", [{"name": "other"}, {"parameters": "factor, x"}])
def test_a_candidate_keeps_the_name_and_signature(bench, change):
    assert bench.judge(operator(), operator(**change)).reason == "interface"


def test_half_precision_fails_against_a_float32_original(bench):
    assert bench.judge(operator(), operator(formula="(x * factor).to(tl.float16)")).reason == "wrong_values"


def test_shapes_that_the_original_gets_wrong_are_not_asked_for(bench):
    aligned = operator(mask="")
    assert isinstance(bench.judge(aligned, operator(mask="", grid="n // 128"), inputs="f32[4096],2.0"), Measurement)
