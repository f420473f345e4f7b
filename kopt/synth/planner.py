"""Decides which seeds a plan makes, and in what order.

recipes        recipes, with the rest of a small graph as plain torch calls; ready in seconds
composed       recipes, with the rest through Inductor
channels_last  both of those, with channels-last convolutions
compiler       Inductor alone: as it comes, in each layout, and with other schedules
"""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from kopt.judge.task.loading import import_source
from kopt.records import Seed
from kopt.synth import overhead, pieces
from kopt.synth.codegen.assemble import Draft
from kopt.synth.codegen.program import Program
from kopt.synth.context import Context, DeviceTurn
from kopt.synth.graph.capture import NotCapturable, capture, new_fake_mode
from kopt.synth.graph.ir import Graph, arguments, is_call
from kopt.synth.graph.launcher import Launch
from kopt.synth.graph.precision import LOWER_PRECISIONS, adopt_dtypes
from kopt.synth.graph.shapes import RECURRENT
from kopt.synth.inductor import Lifted, lift
from kopt.synth.inductor.tuning import Tuner, kernels_ms
from kopt.synth.kernels.conv.rounding import exact_in_library
from kopt.synth.recipes import RECIPES, Recipe
from kopt.synth.rewrites import layout
from kopt.synth.rewriting import Rewritten, Variant, rewrite, variants

# Independent jobs, the most promising first. One that does not apply ends at once.
PLANS = ("recipes", "composed", "channels_last", "compiler")

_LIBRARY = (*RECURRENT, torch.ops.aten.linear, torch.ops.aten.matmul)
_PLAIN_CALLS = 12  # with more left than this, library calls aside, the compiler's fusion decides the outcome
_LATER = 2  # added to the rank of a seed that is unlikely to win
_VARIANTS = 5  # of one plan
_VARIANTS_S = 30.0  # no further variant is begun after this long
_SUGGESTIONS_S = 10.0
_DESCENT_S = 6.0

# Left on, Inductor would convert weights in every call, and activations around each recipe.
_OWN_LAYOUT = {"layout_optimization": False}
_SCHEDULES: dict[str, dict[str, Any]] = {
    "tiled": {"triton.prefer_nd_tiling": True},
    "unsplit": {"split_reductions": False},
    "looped": {"triton.persistent_reductions": False, "unroll_reductions_threshold": 33},
}


class Planner:
    """Whatever uses the device runs inside `device_turn`. Slow work that times nothing uses `shared_turn`."""

    def __init__(self, loaded: Any, plan: str, device_turn: DeviceTurn, shared_turn: DeviceTurn | None = None) -> None:
        self.loaded = loaded
        self.plan = plan
        self.device_turn = device_turn
        self.shared_turn = shared_turn or device_turn
        self.context = Context.of(loaded.device, loaded.task.precision)
        self.fake_mode = new_fake_mode()
        self.started = time.monotonic()
        self.tuner = Tuner(lambda source: vars(import_source(source, "kopt_seed")), device_turn)
        self.arithmetic_s = 0.0
        self.faults: set[str] = set()

    def seeds(self) -> Iterator[Seed]:
        try:
            graph = self._capture()
        except Exception as error:  # the task's own code runs here, on fake tensors, and may do anything
            if self.plan == "compiler":
                yield Seed("compiler", None, f"The forward pass cannot be traced whole: {_first_line(error)}")
            if self.plan in ("compiler", "composed"):
                yield from self._by_submodules(RECIPES if self.plan == "composed" else [])
            return
        self.arithmetic_s = overhead.arithmetic_s(graph)
        has_convolutions = bool(layout.convolutions(graph))
        if self.plan != "compiler" and self.context.cudnn_tf32:
            self._probe_rounding(graph)
        if self.plan == "recipes":
            yield from self._plain(graph, channels_last=False)
        elif self.plan == "composed":
            yield from self._composed(graph, channels_last=False)
        elif self.plan == "channels_last" and has_convolutions:
            yield from self._plain(graph, channels_last=True)
            yield from self._composed(graph, channels_last=True)
        elif self.plan == "compiler":
            yield from self._compiler_alone(graph, has_convolutions)

    def _capture(self) -> Graph:
        with self.device_turn():
            module = self.loaded.reference()
            args, kwargs = self.loaded.fake_inputs(self.fake_mode)
        graph = self._trace(module, args, kwargs)
        torch.cuda.empty_cache()  # the weights are fake now
        return graph

    def _probe_rounding(self, graph: Graph) -> None:
        # Without the answer there is still a seed that rounds everywhere, and one that rounds nowhere.
        with suppress(RuntimeError):  # mostly a device that other tasks have filled
            self.context = replace(self.context, exact_convolutions=exact_in_library(graph, self.shared_turn))
        torch.cuda.empty_cache()

    def _trace(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Graph:
        device = self.loaded.device
        graph = capture(module, args, kwargs, self.fake_mode, device)
        if dtype := LOWER_PRECISIONS.get(self.loaded.task.precision):
            with torch.autocast(device.type, dtype, cache_enabled=False):
                graph = adopt_dtypes(capture(module, args, kwargs, self.fake_mode, device), graph)
        return graph

    def _by_submodules(self, recipes: Sequence[Recipe]) -> Iterator[Seed]:
        with self.device_turn():
            module = self.loaded.reference()
            args, kwargs = self.loaded.inputs(0)
            calls = pieces.observe_calls(module, args, kwargs, self.fake_mode)
        del args, kwargs
        program = Program(self.loaded.task.source)
        drafts = []
        applied: set[str] = set()
        for piece in pieces.find_pieces(module, calls, self._trace):
            rewritten = rewrite(piece.graph, recipes, replace(self.context, compiled=True))
            if len(overhead.device_calls(piece.graph)) < 2 and not rewritten.applied:
                continue  # nothing to fuse
            try:
                lifted = lift(rewritten.graph, program, _OWN_LAYOUT)
            except Exception:  # this submodule stays as it is
                continue
            if lifted.kernels or rewritten.applied:
                self._tune(lifted)
                drafts.append((lifted.draft, piece.paths))
                applied.update(rewritten.applied)
        if drafts and (applied or not recipes):
            prefix = f"recipe:{','.join(sorted(applied))}+" if applied else ""
            yield Seed(f"{prefix}compiler+submodules", pieces.assemble_pieces(program, drafts, self.loaded.workload))

    def _variants(self, graph: Graph, *, channels_last: bool, compiled: bool) -> Iterator[Variant]:
        context = replace(self.context, channels_last=channels_last, compiled=compiled)
        for count, variant in enumerate(variants(graph, RECIPES, context)):
            if count == _VARIANTS or (count and time.monotonic() - self.started > _VARIANTS_S):
                return
            yield variant

    def _without_recipes(self, graph: Graph, *, channels_last: bool) -> Variant:
        return next(variants(graph, [], replace(self.context, channels_last=channels_last, compiled=True)))

    def _plain(self, graph: Graph, *, channels_last: bool) -> Iterator[Seed]:
        for rank, variant in enumerate(self._variants(graph, channels_last=channels_last, compiled=False)):
            yield from self._fault_notes(variant.rewritten)
            rewritten = variant.rewritten.graph
            left = _left_to_fuse(rewritten)
            # Where calls are left to fuse, this is only a stopgap until the compiler has done so.
            if rewritten.launches() and (left == 0 or (left <= _PLAIN_CALLS and rank == 0)):
                draft = Draft.plain(rewritten, self.loaded.task.source)
                yield from self._offer(variant.origin(), draft, rank + _LATER * bool(left))

    def _composed(self, graph: Graph, *, channels_last: bool) -> Iterator[Seed]:
        for rank, variant in enumerate(self._variants(graph, channels_last=channels_last, compiled=True)):
            rewritten = variant.rewritten
            if rewritten.applied and (_left_to_fuse(rewritten.graph) or not rewritten.graph.launches()):
                yield from self._compiled(variant, _OWN_LAYOUT, rank)

    def _compiler_alone(self, graph: Graph, has_convolutions: bool) -> Iterator[Seed]:
        variant = self._without_recipes(graph, channels_last=False)
        lifted = yield from self._compiled(variant, {}, rank=0)
        if lifted and lifted.changed_layout:
            # cuDNN may round to TF32 in one layout and not in the other, so only this one is sure to be as accurate.
            lifted = yield from self._compiled(variant, _OWN_LAYOUT, rank=1, suffix="+same_layout")
        if has_convolutions:
            yield from self._compiled(self._without_recipes(graph, channels_last=True), _OWN_LAYOUT, rank=1)
        if lifted and lifted.kernels:
            yield from self._other_schedules(variant, lifted)

    def _compiled(
        self, variant: Variant, settings: Mapping[str, Any], rank: int, suffix: str = ""
    ) -> Generator[Seed, None, Lifted | None]:
        graph, origin = variant.rewritten.graph, variant.origin() + suffix
        try:
            lifted = lift(graph, self.loaded.task.source, settings)
        except Exception as error:  # Inductor fails in many ways, and the search goes on without it
            note = f"Inductor's output cannot be used: {_first_line(error)}"
            if graph.launches():
                yield from self._offer(origin, Draft.plain(graph, self.loaded.task.source), rank, note)
            else:
                yield Seed(origin, None, note)
            return None
        if lifted.kernels or graph.launches() or self.loaded.task.allow_torch:
            yield from self._offer(origin, lifted.draft, rank, self._tune(lifted))
        elif origin == "compiler":
            yield Seed(origin, None, "Inductor writes no Triton kernel for this task: it only calls libraries.")
        return lifted

    def _other_schedules(self, variant: Variant, first: Lifted) -> Iterator[Seed]:
        """Offers those that give other kernels, unless these were timed and are no faster."""
        seen = [{kernel.body for kernel in first.kernels}]
        best_ms = kernels_ms(first)
        for name, schedule in _SCHEDULES.items():
            if time.monotonic() - self.started > _VARIANTS_S:
                return
            try:
                lifted = lift(variant.rewritten.graph, self.loaded.task.source, {**_OWN_LAYOUT, **schedule})
            except Exception:  # the first schedule stands
                continue
            if (bodies := {kernel.body for kernel in lifted.kernels}) in seen:
                continue
            seen.append(bodies)
            note, time_ms = self._tune(lifted), kernels_ms(lifted)
            if best_ms is None or time_ms is None or time_ms < 0.97 * best_ms:
                best_ms = time_ms or best_ms
                yield from self._offer(f"{variant.origin()}+{name}", lifted.draft, _LATER, note)

    def _tune(self, lifted: Lifted) -> str:
        """Returns a note if the kernels had to keep their first settings."""
        if self.loaded.device.type != "cuda":
            return ""
        try:
            self.tuner.tune(lifted, _SUGGESTIONS_S, _DESCENT_S)
        except RuntimeError as error:  # mostly a device that other tasks have filled
            return f"Its block sizes are not tuned: {_first_line(error)}"
        return ""

    def _offer(self, origin: str, draft: Draft, rank: int, note: str = "") -> Iterator[Seed]:
        """Only a leading seed comes both replayed and not; the others come in the likelier form."""
        example = "\n\n".join(draft.emitter.program.examples.values())
        ways = overhead.ways_to_launch(draft, self.arithmetic_s)[: 2 if rank == 0 else 1]
        try:
            sources = {f"{origin}+graph" if replayed else origin: draft.source(replayed=replayed) for replayed in ways}
        except NotCapturable as error:
            yield Seed(origin, None, f"The forward pass cannot be traced: {error}")
            return
        for position, (name, source) in enumerate(sources.items()):
            yield Seed(name, source, note, example, rank + _LATER * position)

    def _fault_notes(self, rewritten: Rewritten) -> Iterator[Seed]:
        for name, error in rewritten.faults:
            if name not in self.faults:
                self.faults.add(name)
                yield Seed(f"recipe:{name}+failed", None, f"The recipe failed on this graph: {_first_line(error)}")


def _left_to_fuse(graph: Graph) -> int:
    """How many torch calls Inductor could improve on. PyTorch adds a convolution's bias in a pass of its own."""
    calls = [node for node in overhead.device_calls(graph) if not isinstance(node.target, Launch)]
    convolutions = [node for node in calls if is_call(node, *layout.CONVOLUTIONS, torch.ops.aten.conv1d)]
    unbiased = sum(arguments(node)["bias"] is None for node in convolutions)
    return sum(not is_call(node, *_LIBRARY) for node in calls) - unbiased


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:300]
