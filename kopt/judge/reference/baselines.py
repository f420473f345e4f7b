"""The ways to run the unchanged task that a candidate must beat."""

from __future__ import annotations

import errno
import os
from collections.abc import Collection
from contextlib import nullcontext

import torch

from kopt.export.runtime.precision import with_attention, with_cudnn_benchmark
from kopt.hw.worker.channel import Lease
from kopt.hw.worker.messages import Hold
from kopt.judge.reference import overlap
from kopt.judge.reference.cases import CaseGenerator
from kopt.judge.reference.compare import Tally
from kopt.judge.reference.compilers import Call, compile_side_by_side, compiled, compiling
from kopt.judge.reference.graphs import GraphBaseline
from kopt.judge.reference.outcomes import Case
from kopt.judge.reference.samples import TF32
from kopt.judge.task import precision
from kopt.judge.task.loading import is_device_fault, is_out_of_memory
from kopt.judge.task.state import restore, twin
from kopt.judge.task.values import Inputs, result_leaves, synchronize

ATTENTION_BACKENDS = {"cuda": ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"), "cpu": ("MATH",)}

_MANY_CALLS = 24  # and so enough kernels to repay a pool of compilers
_GRAPHS = "CUDA graphs"
_MATMULS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "multi_head_attention_forward")
# A baseline is held to the reference only loosely: this is to notice a broken one, never to weaken a rival.
_BROKEN_FACTOR = 100


def family_of(name: str) -> str:
    """A baseline is a family's call, as it is or replayed as a CUDA graph."""
    return "eager" if name in ("graph", TF32) else name.removesuffix("_graph")


def is_graph(name: str) -> bool:
    return name.endswith("graph")


def with_options(work: Call, *, cudnn_benchmark: bool, attention: str | None) -> Call:
    """`work` is a whole turn of calls, as a user would set these once."""
    work = with_attention(work, attention) if attention else work
    return precision.deterministic_cudnn(False)(with_cudnn_benchmark(work) if cudnn_benchmark else work)


class Baselines:
    def __init__(self, generator: CaseGenerator, lease: Lease) -> None:
        self._oracle, self._risks, self._ops = generator.oracle, generator.risks, generator.ops
        self._lease = lease
        loaded = self._oracle.loaded
        self._on_gpu, self._has_ranges = loaded.device.type == "cuda", bool(loaded.workload.ranges)
        self.warnings: list[str] = []
        self.reference = "original" if loaded.task.kind == "operator" else "eager"
        self.cudnn_benchmark = self._on_gpu and any(op.startswith("conv") for op in self._ops)
        self.attention: dict[str, str] = {}  # by baseline, where a backend beats torch's own choice
        self.is_choosing = False  # whether `attention` holds a backend on trial
        self.is_stopgap = False  # whether another referee builds the baselines that audits use
        self._model = twin(self._oracle.model)
        self._families: dict[str, Call] = {}
        self._calls: dict[tuple[str, str], Call] = {}  # by name and sizes
        self._broken: set[str] = set()

    @property
    def has_attention(self) -> bool:
        return self.reference == "eager" and any("attention" in op for op in self._ops)

    @property
    def gains_from_tf32(self) -> bool:
        matrices = [each.dtype == torch.float32 for each in self._model.parameters() if each.dim() > 1]
        is_float32 = any(matrices or [each.dtype == "float32" for each in self._oracle.loaded.workload.inputs])
        is_off = torch.backends.cuda.matmul.fp32_precision != "tf32"
        return (
            self._on_gpu
            and self.reference == "eager"
            and is_float32
            and is_off
            and not self._ops.keys().isdisjoint(_MATMULS)
        )

    def names(self, late: Collection[str] = ()) -> list[str]:
        """`late` holds the families that are slow to compile, and are wanted too."""
        if self.reference == "original":
            return ["original"]
        families = ["eager", "compile_dynamic" if self._has_ranges else "compile", *late]
        families = families if self._oracle.loaded.task.against_compile else families[:1]
        graphs = [f"{family}_graph".removeprefix("eager_") for family in families] if self._on_gpu else []
        return [name for name in (*families, *graphs) if self._broken.isdisjoint((name, family_of(name)))]

    def serves_ranges(self, name: str) -> bool:
        """`compile` is compiled anew for each shape."""
        return family_of(name) != "compile" and name != TF32

    def under_options(self, name: str, work: Call) -> Call:
        attention = self.attention.get("eager" if name == TF32 else name)
        work = with_options(work, cudnn_benchmark=self.cudnn_benchmark, attention=attention)
        return precision.float32_arithmetic("tf32")(work) if name == TF32 else work

    def ready_for(self, name: str, case: Case, work: Inputs, *, is_point: bool) -> Call | None:
        """The baseline, for timed calls on these tensors."""
        call = self.get(name, case, is_point=is_point)
        if isinstance(call, GraphBaseline):
            try:
                self.reset(case)
                self.under_options(name, call.record_on)(work)
            except RuntimeError as error:  # it worked before, so memory has run short
                if is_device_fault(error):
                    raise
                del self._calls[name, repr(case.sizes)]
                return None
        return call

    def get(self, name: str, case: Case, *, is_point: bool = True) -> Call | None:
        """The baseline, ready for the case's sizes. None where it does not work; at a point, that is the end of it."""
        key = name, repr(case.sizes)
        if key not in self._calls and self._broken.isdisjoint((name, family_of(name))):
            try:
                self._lease.announce(f"building the {name} baseline")
                self._calls[key] = self.under_options(name, self._build)(name, case, is_point)
            except Exception as error:
                if is_device_fault(error) or name == self.reference or (is_out_of_memory(error) and not is_graph(name)):
                    raise
                if os.strerror(errno.ENOSPC) in str(error):  # leaving a rival out for that would flatter every result
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
                if self.is_choosing and name in self.attention:
                    return None  # the backend's fault, which must not cost the baseline
                if self.attention.pop(name, None):
                    return self.get(name, case, is_point=is_point)
                if is_point:
                    self._leave_out(name, error)
            self._lease.announce("timing baselines")
        return self._calls.get(key)

    def _leave_out(self, name: str, error: Exception) -> None:
        if not is_out_of_memory(error):
            self._broken.add(name)
        cause = str(error).strip().partition("\n")[0][:200]
        if name != TF32:
            self.warnings.append(f"The `{name}` baseline is left out: {type(error).__name__}: {cause}")

    def reset(self, case: Case) -> None:
        restore(self._model, case.start_state)

    def drop_graphs(self, keep: str = "") -> None:
        """A graph holds copies of the inputs and every intermediate."""
        self._calls = {key: call for key, call in self._calls.items() if not is_graph(key[0]) or key[0] == keep}

    def drop(self, case: Case) -> None:
        self._calls = {key: call for key, call in self._calls.items() if key[1] != repr(case.sizes)}

    def _build(self, name: str, case: Case, is_point: bool) -> Call:
        family = family_of(name)
        if is_graph(name):
            if self.get(family, case, is_point=is_point) is None:
                raise RuntimeError("there is nothing to capture")
            call = self._capture(self._families[family], case)
            self._check(name, call, case)
            return call
        if family not in self._families:
            model = self._oracle.as_allowed(self._model, case.inputs())
            is_plain = family == self.reference
            if not is_plain and self._on_gpu and sum(self._ops.values()) >= _MANY_CALLS:
                compile_side_by_side()
            call = model if is_plain else compiled(model, family, has_ranges=self._has_ranges)
            self._families[family] = self._oracle.as_judged(self._model, call)
        # cuDNN benchmarks its algorithms in the first run, and must not be disturbed.
        first_run: Hold = "exclusive" if self.cudnn_benchmark and not self.is_stopgap else "shared"
        has_two_passes = self._on_gpu and self._oracle.loaded.task.backward and family.startswith("compile")
        synchronize(self._oracle.loaded.device)
        with (
            self._lease.holding(first_run),
            nullcontext() if family == self.reference else compiling(self._lease, first_run),
            nullcontext() if family == self.reference else overlap.settings_side_by_side(),
            overlap.both_passes_at_once() if has_two_passes else nullcontext(),
        ):
            self._check(name, self._families[family], case)
        return self._families[family]

    def _capture(self, call: Call, case: Case) -> Call:
        if case.effects:
            raise RuntimeError("the reference changes its arguments in ways that a replay would not")
        if _GRAPHS in self._risks.left_out:
            raise RuntimeError("a capture ended the process that tried it")
        inputs = case.inputs().copy()
        written = [inputs.labels()[index] for kind, index in case.expected if kind == "input"]
        self.reset(case)
        with self._risks.taking(_GRAPHS):
            return GraphBaseline(call, self._model, inputs, written)

    def _check(self, name: str, call: Call, case: Case) -> None:
        self.reset(case)
        args, kwargs = case.inputs().copy().arguments()
        leaves = result_leaves(call(*args, **kwargs))
        synchronize(self._oracle.loaded.device)
        if name in (TF32, self.reference) or case.weights is not self._oracle.weights:
            return
        for path, leaf in leaves:
            if (
                (expected := case.expected.get(("output", path))) is not None
                and not expected.exact
                and leaf is not None
            ):
                error = Tally.of(expected, leaf).error
                if error > _BROKEN_FACTOR * expected.tolerance:
                    raise RuntimeError(f"its result is off by {error:.2g}")
                if (
                    error > expected.tolerance
                    and name.startswith("compile")
                    and not (is_graph(name) or case.is_other_shape)
                ):
                    self.warnings.append(
                        f"torch.compile is less exact here ({error:.2g}) than candidates may be "
                        f"({expected.tolerance:.2g}), and still counts as a baseline. --precision evens that out."
                    )
                    return
