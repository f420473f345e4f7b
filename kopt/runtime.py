"""What candidates may import. Stored sources use these names, so each stays as it is. Exported files hold copies."""

from kopt.export.runtime.baseline import Baseline, ReplayedBaseline
from kopt.export.runtime.computation import Computation
from kopt.export.runtime.launch import launch_directly
from kopt.export.runtime.module_guard import guarded
from kopt.export.runtime.precision import with_attention, with_autocast, with_cudnn_benchmark
from kopt.export.runtime.ranges import Ranges
from kopt.export.runtime.replay import Replay
from kopt.export.runtime.replayed import replayed
from kopt.export.runtime.submodules import Submodules
from kopt.export.runtime.weight_cache import WeightCache
from kopt.export.runtime.writes import Writes

__all__ = [
    "Baseline",
    "Computation",
    "Ranges",
    "Replay",
    "ReplayedBaseline",
    "Submodules",
    "WeightCache",
    "Writes",
    "guarded",
    "launch_directly",
    "replayed",
    "with_attention",
    "with_autocast",
    "with_cudnn_benchmark",
]
