"""What candidates may import. Stored sources use these names, so each stays as it is. Exported files hold copies."""

from kopt.export.runtime.baseline import Baseline, ReplayedBaseline
from kopt.export.runtime.carried import Carried
from kopt.export.runtime.computation import Computation
from kopt.export.runtime.differentiable import Differentiable
from kopt.export.runtime.gpu_weight_cache import GpuWeightCache
from kopt.export.runtime.launch import launch_directly
from kopt.export.runtime.managed import managed
from kopt.export.runtime.precision import with_attention, with_autocast, with_cudnn_benchmark
from kopt.export.runtime.ranges import Ranges
from kopt.export.runtime.replay import Replay
from kopt.export.runtime.replayed import replayed
from kopt.export.runtime.step_replay import StepReplay
from kopt.export.runtime.submodules import Submodules
from kopt.export.runtime.tapes import Tapes
from kopt.export.runtime.unverified import guarded
from kopt.export.runtime.weight_cache import WeightCache

__all__ = [
    "Baseline",
    "Carried",
    "Computation",
    "Differentiable",
    "GpuWeightCache",
    "Ranges",
    "Replay",
    "ReplayedBaseline",
    "StepReplay",
    "Submodules",
    "Tapes",
    "WeightCache",
    "guarded",
    "launch_directly",
    "managed",
    "replayed",
    "with_attention",
    "with_autocast",
    "with_cudnn_benchmark",
]
