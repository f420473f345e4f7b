import pytest

from kopt.hw import cpu
from tests.synth.helpers import seed_of
from tests.synth.modules import ranged

pytestmark = pytest.mark.slow


def test_a_seed_whose_model_branches_on_a_size_passes_the_audit_of_its_ranges(bench):
    forward = """
    h = self.fc(F.layer_norm(x, [16])).relu()
    return (h - h.mean(1, keepdim=True) if x.shape[1] > 1 else h).softmax(-1)
    """
    source = ranged(forward, [(1, 1, 16), (6, 50, 16), (3, 9, 16)], init="self.fc = nn.Linear(16, 24)")
    if not bench.on_gpu:
        cpu.activate()
    seed, _ = seed_of(source, [], "cuda" if bench.on_gpu else "cpu", compiled=True)
    measurement = bench.audit(source, seed)
    assert len(measurement.points) == 3, measurement
