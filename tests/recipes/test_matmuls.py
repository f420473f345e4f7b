import pytest
import torch

from kopt.records.target import target_of
from kopt.synth.kernels.matmul import recipe as matmuls
from tests.recipes.modules import TENSOR_CORES, assert_exact, built, pair, results, task

slow = pytest.mark.slow

LINEAR = task("torch.relu(self.fc(x) * 1.5)", (37, 301), fc="nn.Linear(301, 131)")
CASES = [
    pytest.param(
        task(
            "h = self.fc(F.gelu(x) * self.g); F.silu(h) + h + y",
            (3, 7, 77),
            (7, 130),
            g="parameter(77)",
            fc="nn.Linear(77, 130)",
        ),
        id="prologue and residual",
    ),
    pytest.param(
        task("(x @ y.transpose(-1, -2)) / 8", (2, 3, 129, 65), (3, 131, 65)), id="broadcast batch", marks=slow
    ),
    pytest.param(task("torch.bmm(x.mT, torch.tanh(y))", (2, 67, 133), (2, 67, 129)), id="columns", marks=slow),
    pytest.param(task("torch.addmm(y, x, self.w)", (5, 70), (5, 1), w="parameter(70, 140)"), id="addmm", marks=slow),
    pytest.param(task("self.fc(x[:, 1::2])", (1, 141), fc="nn.Linear(70, 129, False)"), id="one row", marks=slow),
]


@pytest.fixture
def split(monkeypatch):
    monkeypatch.setattr(matmuls, "_SPLIT_FLOPS", 0)

    def build(source, **context):
        seed = built(source, ["matmuls"], **TENSOR_CORES, **context)
        assert "float16" in seed.source
        return seed

    return build


@pytest.mark.parametrize("source", CASES)
def test_split_planes_are_as_accurate_as_fp32(source, split):
    assert_exact(split(source), tolerance=6e-7)


@slow
def test_planes_are_read_through_descriptors_where_there_is_tma(split, monkeypatch):
    monkeypatch.setitem(TENSOR_CORES, "target", target_of("sm_90"))
    seed = split(task("x @ y", (2, 129, 70), (2, 70, 130), unused="None"))
    assert "TMA=True" in seed.source
    assert_exact(seed, tolerance=6e-7)


@pytest.mark.parametrize("source", CASES)
def test_one_fused_kernel(source):
    assert_exact(built(source, ["matmuls"], chosen={"matmuls": "fused"}))


@slow
def test_every_preset_and_a_split_sum_agree(split):
    seed = split(LINEAR)
    for setting in [*seed.FUSED_LINEAR_MUL_RELU_KERNEL_PRESETS[:2], {"SPLIT": 4}]:
        seed.FUSED_LINEAR_MUL_RELU_KERNEL_KNOBS.update(setting)
        assert_exact(seed, tolerance=6e-7)


@slow
def test_a_few_long_rows_are_shared_out(split, monkeypatch):
    monkeypatch.setitem(TENSOR_CORES, "units", 32)
    seed = split(task("x @ y", (129, 2601), (2601, 130), unused="None"))
    assert "to_planes_peaks_kernel" in seed.source
    assert_exact(seed, tolerance=6e-7)


@slow
def test_one_plane_has_the_error_of_tf32(split):
    seed = split(LINEAR, matmul_tf32=True)
    assert "PLANES=1" in seed.source
    assert_exact(seed, tolerance=4e-4)


def test_rows_of_any_magnitude_and_infinities_survive(split):
    seed = split(task("self.fc(x)", (9, 301), fc="nn.Linear(301, 131, False)"))
    candidate, reference = pair(seed)
    x = torch.randn(9, 301) * torch.tensor([1e-30, 1e-10, 1e5, 1e30, 1, 1, 1, 1, 0])[:, None]
    x[4, 3], x[5, 300], x[6, 0] = float("inf"), float("-inf"), float("nan")
    reference.fc.weight.data[7:40] *= 1e6
    (got, _), (wanted, _) = results(seed, candidate, reference, [x])
    for row in (0, 1, 2, 3, 7):
        assert (got[row] - wanted[row]).double().norm() <= 2e-6 * wanted[row].double().norm()
    torch.testing.assert_close(got[[4, 5, 6, 8]], wanted[[4, 5, 6, 8]], equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("source", CASES)
@pytest.mark.parametrize("least_flops", [0, 2**60], ids=["split", "fused"])
def test_on_a_gpu(source, least_flops, monkeypatch):
    monkeypatch.setattr(matmuls, "_SPLIT_FLOPS", least_flops)
    assert_exact(built(source, ["matmuls"], device="cuda", chosen={"small matmuls": "fused"}), device="cuda")


@pytest.mark.gpu
def test_a_long_positive_sum_is_not_biased():
    source = task("x @ y", "torch.rand(257, 20001)", "torch.rand(20001, 259)", unused="None")
    assert_exact(built(source, ["matmuls"], device="cuda"), tolerance=3e-6, device="cuda")
