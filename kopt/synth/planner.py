"""Decides which seeds a plan makes, and in what order.

recipes   recipes, with the rest of a small graph as plain torch calls, and then with the rest through Inductor
compiler  Inductor alone: as it comes, in each layout, and with other schedules
regions   recipes and Inductor in each region of a frame, for an LLM to rewrite; it runs only when that is asked for
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kopt.records import Seed
from kopt.records.trial import LONG_SHOT
from kopt.synth import overhead, pieces
from kopt.synth.codegen.assemble import Draft, seed_source
from kopt.synth.codegen.program import Program
from kopt.synth.context import Context, DeviceTurn
from kopt.synth.graph.capture import NotCapturable, new_fake_mode
from kopt.synth.graph.domain import Domain
from kopt.synth.graph.ir import Graph, arguments, is_call, value
from kopt.synth.graph.launcher import Launch
from kopt.synth.graph.shapes import CONVOLUTIONS, MATMULS
from kopt.synth.graph.sizes import NeedsFixedSize
from kopt.synth.inductor import Lifted, NotLiftable, lift
from kopt.synth.kernels.conv.rounding import exact_in_library
from kopt.synth.recipes import RECIPES, Recipe
from kopt.synth.regions.frame import Frame
from kopt.synth.rewrites import layout
from kopt.synth.rewriting import Rewritten, Variant, rewrite, variants
from kopt.synth.tracing import trace_module, trace_task

PLANS = ("recipes", "compiler")  # independent jobs, the more promising first

_BUILT_IN = [recipe for recipe in RECIPES if recipe.built_in]
_PLAIN_CALLS = 12  # with more left than this, library calls aside, the compiler's fusion decides the outcome
_LAUNCHES_A_CALL = 4  # with so many kernels for each call that is left, the compiler has little to add
_LATER = 2  # added to the rank of a seed that is unlikely to win
_VARIANTS = LONG_SHOT  # in one layout, and with or without the compiler. Their places are their ranks
_VARIANTS_S = 45.0  # no further variant is begun after this long

# Left on, Inductor would convert weights in every call, and activations around each recipe.
_OWN_LAYOUT = {"layout_optimization": False}
# Under this setting Inductor writes a vector times a matrix as a reduction, and fuses it with its neighbours.
_FUSED_VECTORS = {"coordinate_descent_tuning": True}
_SCHEDULES: dict[str, dict[str, Any]] = {
    "tiled": {"triton.prefer_nd_tiling": True},
    "unsplit": {"split_reductions": False},
    "looped": {"triton.persistent_reductions": False, "unroll_reductions_threshold": 33},
}


class Planner:
    """What little it runs on the device, it runs inside `shared_turn`. Most tasks need none."""

    def __init__(self, loaded: Any, plan: str, shared_turn: DeviceTurn) -> None:
        self.loaded = loaded
        self.plan = plan
        self.shared_turn = shared_turn
        self.context = Context.of(loaded.device, loaded.task.precision)
        self.started = time.monotonic()
        self.graphs: Sequence[Graph] = ()
        self.arithmetic_s = 0.0
        self.faults: set[str] = set()
        self.least_left = math.inf  # the library calls of a plain seed that leaves nothing to fuse

    def seeds(self) -> Iterator[Seed]:
        try:
            graphs = trace_task(self.loaded, self.shared_turn)
        except Exception as error:  # the task's own code runs here, on fake tensors, and may do anything
            if self.plan == "compiler":
                yield Seed("compiler", None, f"The forward pass cannot be traced whole: {_first_line(error)}")
            yield from self._by_submodules(RECIPES if self.plan == "recipes" else _BUILT_IN)
            return
        yield from self.seeds_of(graphs)

    def seeds_of(self, graphs: Sequence[Graph]) -> Iterator[Seed]:
        """For graphs that are ready: the cases of the task's forward pass, the most general first."""
        self.graphs = graphs
        self.arithmetic_s = overhead.arithmetic_s(graphs[0])
        has_convolutions = bool(layout.convolutions(graphs[0]))
        if self.plan == "compiler":
            yield from self._compiler_alone(has_convolutions)
            return
        if self.plan == "regions":
            source, applied = Frame(graphs, self.loaded.task.source, self.context).compiled_source()
            yield Seed(f"recipe:{','.join(applied)}+" * bool(applied) + "compiler+regions", source)
            return
        if self.context.cudnn_tf32 and torch.cuda.is_available():
            self._probe_rounding()
        has_convolutions |= self.context.target.has_tensor_cores and bool(layout.half_1d_convolutions(graphs[0]))
        layouts = [True, False] if has_convolutions else [False]
        yield from _in_turns([self._plain(channels_last) for channels_last in layouts])
        yield from _in_turns([self._composed(channels_last) for channels_last in layouts])

    def _probe_rounding(self) -> None:
        # Without the answer there is still a seed that rounds everywhere, and one that rounds nowhere.
        with suppress(RuntimeError, NeedsFixedSize, TypeError):  # a device that other tasks have filled, or free sizes
            self.context = replace(self.context, exact_convolutions=exact_in_library(self.graphs[0], self.shared_turn))
        torch.cuda.empty_cache()

    def _by_submodules(self, recipes: Sequence[Recipe]) -> Iterator[Seed]:
        fake_mode = new_fake_mode()
        with self.shared_turn():
            module = self.loaded.reference()
            args, kwargs = self.loaded.inputs(0)
            calls = pieces.observe_calls(module, args, kwargs, fake_mode)
        del args, kwargs
        program = Program(self.loaded.task.source)
        drafts = []
        applied: set[str] = set()
        for piece in pieces.find_pieces(module, calls, partial(trace_module, self.loaded, fake_mode=fake_mode)):
            rewritten = rewrite(piece.graph, recipes, replace(self.context, compiled=True))
            if len(overhead.device_calls(piece.graph)) < 2 and not rewritten.applied:
                continue  # nothing to fuse
            try:
                lifted = lift(rewritten.graph, program, _OWN_LAYOUT)
            except Exception:  # this submodule stays as it is
                continue
            if lifted.kernels or rewritten.applied:
                drafts.append((lifted.draft, piece.paths))
                applied.update(rewritten.applied)
        if drafts and (applied or self.plan == "compiler"):
            prefix = f"recipe:{','.join(sorted(applied))}+" if applied else ""
            yield Seed(f"{prefix}compiler+submodules", pieces.assemble_pieces(program, drafts, self.loaded.workload))

    def _variants(self, recipes: Sequence[Recipe], *, channels_last: bool, compiled: bool) -> Iterator[Variant]:
        context = replace(self.context, channels_last=channels_last, compiled=compiled)
        for variant in itertools.islice(variants(self.graphs[0], recipes, context), _VARIANTS):
            yield variant
            if self._is_late():
                return

    @property
    def _is_minor_graph(self) -> bool:
        """Replayed, its plain calls cost its model little, and the whole search would wait for the compiler."""
        return self.context.target.is_gpu and (self.loaded.task.share or 1) < 0.5

    def _is_late(self) -> bool:
        return time.monotonic() - self.started > _VARIANTS_S

    def _cases(self, variant: Variant) -> list[Graph]:
        return [variant.rewritten.graph, *map(variant.of, self.graphs[1:])]

    def _plain(self, channels_last: bool) -> Iterator[list[Seed]]:
        for rank, variant in enumerate(self._variants(RECIPES, channels_last=channels_last, compiled=False)):
            seeds = list(self._fault_notes(variant.rewritten))
            left = _left_to_fuse(variant.rewritten.graph)
            # Where calls are left to fuse, this is only a stopgap until the compiler has done so.
            launches = len(variant.rewritten.graph.launches())
            if launches and (left == 0 or ((left <= _PLAIN_CALLS or self._is_minor_graph) and rank == 0)):
                is_stopgap = left * _LAUNCHES_A_CALL > launches
                seeds += self._offer_plain(variant.origin(), self._cases(variant), rank + _LATER * is_stopgap)
            if launches and left == 0 and self.context.target.is_gpu:
                self.least_left = min(self.least_left, _library_calls(variant.rewritten.graph))
            yield seeds
            if left > _PLAIN_CALLS and rank == 0:
                return

    def _composed(self, channels_last: bool) -> Iterator[list[Seed]]:
        for rank, variant in enumerate(self._variants(RECIPES, channels_last=channels_last, compiled=True)):
            rewritten = variant.rewritten
            if rewritten.applied and (_left_to_fuse(rewritten.graph) or not rewritten.graph.launches()):
                is_weak = _library_calls(rewritten.graph) > self.least_left
                seeds = self._compiled(variant, _OWN_LAYOUT, rank + _LATER * is_weak)
                yield [replace(seed, is_mostly_compiled=is_weak) for seed in seeds]

    def _compiler_alone(self, has_convolutions: bool) -> Iterator[Seed]:
        found = self._variants(_BUILT_IN, channels_last=False, compiled=True)
        variant = next(found)
        yield from self._fault_notes(variant.rewritten)
        lifted = yield from self._compiled(variant, {}, rank=0)
        if has_convolutions:
            yield from self._compiled(
                next(self._variants(_BUILT_IN, channels_last=True, compiled=True)), _OWN_LAYOUT, 1
            )
        if lifted and lifted.changed_layout:
            # cuDNN may round to TF32 in one layout and not in the other, so only this one is sure to be as accurate.
            lifted = yield from self._compiled(variant, _OWN_LAYOUT, rank=1, suffix="+same_layout")
        if self.context.target.is_gpu and any(map(_is_vector_times_matrix, variant.rewritten.graph.find(*MATMULS))):
            yield from self._compiled(variant, _OWN_LAYOUT | _FUSED_VECTORS, rank=1, suffix="+fused_vectors")
        for other in found:
            yield from self._compiled(other, {}, rank=_LATER)
        if lifted and lifted.kernels:
            yield from self._other_schedules(variant, lifted)

    def _compiled(
        self, variant: Variant, settings: Mapping[str, Any], rank: int, suffix: str = ""
    ) -> Generator[Seed, None, Lifted | None]:
        graphs, origin = self._cases(variant), variant.origin() + suffix
        try:
            lifted = self._lift(graphs, settings)
        except Exception as error:  # Inductor fails in many ways, and the search goes on without it
            note = f"Inductor's output cannot be used: {_first_line(error)}"
            yield from list(self._offer_plain(origin, graphs, rank, note)) or [Seed(origin, None, note)]
            return None
        if lifted.kernels or graphs[0].launches() or self.loaded.task.allow_torch:
            yield from self._offer_lifted(origin, graphs[0], lifted, rank)
        elif origin == "compiler":
            yield Seed(origin, None, "Inductor writes no Triton kernel for this task: it only calls libraries.")
        return lifted

    def _other_schedules(self, variant: Variant, first: Lifted) -> Iterator[Seed]:
        """Offers those that give other kernels."""
        seen, graphs = [{kernel.body for kernel in first.kernels}], self._cases(variant)
        whole: dict[str, dict[str, Any]] = {"whole": {}} if first.shares_layers else {}
        for name, schedule in (whole | _SCHEDULES).items():
            if self._is_late():
                return
            try:
                lifted = self._lift(graphs, _OWN_LAYOUT | schedule, share_layers=name not in whole)
            except Exception:  # the first schedule stands
                continue
            if (bodies := {kernel.body for kernel in lifted.kernels}) not in seen:
                seen.append(bodies)
                yield from self._offer_lifted(f"{variant.origin()}+{name}", graphs[0], lifted, _LATER)

    def _lift(self, graphs: Sequence[Graph], settings: Mapping[str, Any], *, share_layers: bool = True) -> Lifted:
        # A layout that Inductor chooses would be undone at each layer's ends.
        if share_layers and (_OWN_LAYOUT.items() <= settings.items() or not layout.convolutions(graphs[0])):
            with suppress(NotLiftable):
                return lift(graphs, self.loaded.task.source, settings, share_layers=True)
        return lift(graphs, self.loaded.task.source, settings)

    def _offer_plain(self, origin: str, graphs: Sequence[Graph], rank: int, note: str = "") -> Iterator[Seed]:
        if all(graph.launches() for graph in graphs):
            program = Program(self.loaded.task.source)
            drafts = [Draft.plain(graph.copy(), program) for graph in graphs]
            yield from self._offer(origin, drafts, overhead.ways_to_launch(graphs[0], self.arithmetic_s), rank, note)

    def _offer_lifted(self, origin: str, graph: Graph, lifted: Lifted, rank: int) -> Iterator[Seed]:
        launches = lifted.launches // len(lifted.drafts)
        yield from self._offer(
            origin, lifted.drafts, overhead.ways_to_launch(graph, self.arithmetic_s, launches), rank, ""
        )

    def _offer(self, origin: str, drafts: Sequence[Draft], ways: list[bool], rank: int, note: str) -> Iterator[Seed]:
        """Only a leading seed comes both replayed and not; the others come in the likelier form."""
        example = "\n\n".join(drafts[0].emitter.program.examples.values())
        workload = self.loaded.workload
        domains = [draft.emitter.graph.domain for draft in drafts]
        if missed := Domain(workload.ranges).outside(domains, [point.sizes for point in workload.points]):
            note = f"It leaves some sizes to the original, such as {missed}. {note}".strip()
        for position, replayed in enumerate(ways[: 2 if rank == 0 else 1]):
            try:
                source = seed_source(drafts, replayed=replayed)
            except NotCapturable as error:
                yield Seed(origin, None, f"The forward pass cannot be traced: {error}")
                return
            # Where launches are the likely cost, the form that pays for each of them goes after every variant.
            later = position * (_LATER if replayed else LONG_SHOT)
            yield Seed(f"{origin}+graph" if replayed else origin, source, note, example, rank + later)

    def _fault_notes(self, rewritten: Rewritten) -> Iterator[Seed]:
        for name, error in rewritten.faults:
            if name not in self.faults:
                self.faults.add(name)
                if isinstance(error, NeedsFixedSize):
                    yield Seed(f"recipe:{name}+left_out", None, f"The recipe needs a size to be fixed: {error}")
                else:
                    yield Seed(f"recipe:{name}+failed", None, f"The recipe failed on this graph: {_first_line(error)}")


def _in_turns(sources: Sequence[Iterator[list[Seed]]]) -> Iterator[Seed]:
    pending = list(sources)
    while pending:
        source = pending.pop(0)
        if (seeds := next(source, None)) is not None:
            yield from seeds
            pending.append(source)


def _left_to_fuse(graph: Graph) -> int:
    """How many torch calls Inductor could improve on. PyTorch adds a convolution's bias in a pass of its own."""
    calls = [node for node in overhead.device_calls(graph) if not isinstance(node.target, Launch)]
    biased = sum(arguments(node)["bias"] is not None for node in calls if is_call(node, *CONVOLUTIONS))
    return sum(not overhead.is_library_call(node) for node in calls) + biased


def _library_calls(graph: Graph) -> int:
    return sum(map(overhead.is_library_call, overhead.device_calls(graph)))


def _is_vector_times_matrix(matmul: Any) -> bool:
    result = value(matmul)
    return result.dim() > 0 and result.numel() == result.shape[-1]


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:300]
