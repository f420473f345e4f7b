"""The parts of a model that are worth a search, as the tasks of one campaign."""

from __future__ import annotations

import collections
import json
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from kopt.api.live import LiveTask
from kopt.api.saved import bundle_of
from kopt.api.session import run_tasks
from kopt.backend.application import Application
from kopt.backend.deferred import StaleLogits
from kopt.backend.rebinding import Rebinding
from kopt.backend.recording.files import delete_recordings, save_recordings
from kopt.backend.recording.groups import groups_of
from kopt.backend.recording.recorder import Recorder
from kopt.backend.recording.session import Survey, left_as_it_was, making_room, through
from kopt.backend.recording.tasks import GraphTask, task_of
from kopt.backend.tracer import Tracer
from kopt.config.settings import Settings
from kopt.engine.campaign.progress import INTERRUPTED
from kopt.errors import InputError, Stopped, UnfitTask
from kopt.export.runtime.flatten import map_tensors
from kopt.records import Bundle, Task, digest
from kopt.records.pattern import Binding
from kopt.report.model_view import MODEL_REPORT, GraphRow
from kopt.source.tasks import load_task
from kopt.store import write_atomically
from kopt.store.files import writing

GRAPHS = "graphs"  # the campaign's folder of task files
MOST_GRAPHS = 12
LEAST_SHARE = 0.001  # of the time in all graphs
_WORTH_COMPILING = 0.2  # likewise: torch.compile takes minutes on a deep graph, however seldom that runs
_REPORTED = ("ranges", "best", "baselines_ms", "speedup", "standing", "kernels")


@dataclass
class _Part:
    task: Task
    binding: Binding
    seconds: float
    calls: int
    original: str | None = None


class Parts:
    """Dynamo's graphs of the recording are kept until `exits` ends, for the kernels to be tried in."""

    def __init__(
        self, model: torch.nn.Module, run: Callable, seen: Survey, max_length: int | None, exits: ExitStack
    ) -> None:
        self._model, self._seen = model, seen
        runs, tracing = 1 + seen.sets_up, exits.enter_context(ExitStack())
        for defers_logits in (True, False):
            recorder = Recorder(model, defers=defers_logits)
            with suppress(StaleLogits), left_as_it_was(model, seen.runs_backward):
                for _ in range(runs):  # each is traced anew, or Dynamo may keep the first call's graphs
                    tracing.close()
                    self._rebinding = Rebinding(recorder)
                    self._tracer = tracing.enter_context(closing(Tracer(self._rebinding)))
                    with through(model, seen.entries, self._tracer) as handler:
                        result = run(model)
            if not recorder.readings.are_any():
                break
            recorder.close()
        del result  # logits that it holds have counted as read
        if seen.entries and not handler.calls:
            raise InputError("`run` is called several times, and made no call the second time; use no spent iterator")
        groups = sorted(groups_of(recorder.recorded), key=lambda group: -group.seconds)
        recorder.close()
        self._rebinding.use(lambda module: module.forward)  # the recorded examples may go
        total = sum(group.seconds for group in groups)
        with left_as_it_was(model):
            self.graphs = [
                task_of(each, max_length) for each in groups[:MOST_GRAPHS] if each.seconds > LEAST_SHARE * total
            ]
        self.graphs = [replace(each, calls=-(-each.calls // runs), seconds=each.seconds / runs) for each in self.graphs]
        self._skeletons = recorder.skeletons
        self._recurrent = {} if seen.runs_backward else self._recurrent_layers()
        devices = [each.device for each in self.graphs] + [
            torch.device(each.device) for each in self._recurrent.values()
        ]
        if not devices:
            cause = "torch.compile finds no graph in them"
            raise UnfitTask("no_graph", f"Nothing can be optimised in the calls of {type(model).__name__}: {cause}.")
        self.device = devices[0]
        self.graphs = [each for each in self.graphs if each.device.type == self.device.type]

    def application(self, bundles: list[Bundle]) -> Application:
        application = Application(bundles, type(self._model).__name__)
        self._rebinding.use(application.compiler.bind)
        application.tracer = self._tracer
        return application

    def _recurrent_layers(self) -> dict[str, LiveTask]:
        """Dynamo leaves them out of its graphs, so each is a task as it stands."""
        layers = {}
        for path, calls in self._seen.recurrent.items():
            kinds = collections.defaultdict(list)  # with a state and without one, say: a task takes one kind of call
            for call in sorted(calls, key=lambda call: repr(map_tensors(lambda tensor: tensor.shape, call))):
                kinds[repr(map_tensors(torch.Tensor.dim, call))].append(call)
            layers[path] = LiveTask(self._model.get_submodule(path), max(kinds.values(), key=len))
        return layers

    def search(
        self, settings: Settings, out: Path, progress: bool, compare: bool
    ) -> tuple[list[Bundle], list[GraphRow]]:
        """The winners, and a row of the report for each part."""
        folder = out / GRAPHS
        files = {folder / f"{graph.name}.py": graph for graph in self.graphs}
        for path, graph in files.items():
            write_atomically(path, graph.source)
        parts = [self._graph_part(path, graph, settings) for path, graph in files.items()]
        parts += self._recurrent_parts(settings, out)
        total = sum(part.seconds for part in parts)
        # Half is shared out evenly, as even a minor graph needs time to judge its seeds.
        tasks = [
            replace(
                part.task,
                share=(part.seconds / total + 1 / len(parts)) / 2,
                against_compile=compare and part.seconds > _WORTH_COMPILING * total,
            )
            for part in parts
        ]
        try:
            with writing(folder):
                (out / MODEL_REPORT).unlink(missing_ok=True)  # an earlier run's
                if files:
                    save_recordings({path: (graph.examples, graph.weights) for path, graph in files.items()}, folder)
            with making_room(self._model):
                result = run_tasks(tasks, settings, out, progress=progress)
        finally:
            delete_recordings(list(files), folder)  # the model has them, and a resumed run records them again
        if result.exit_code == INTERRUPTED:
            raise KeyboardInterrupt(f"the results so far are in {out}")
        if result.exit_code == Stopped.exit_code and result.message:
            raise Stopped(f"{result.message} The results so far are in {out}.")
        bundles, rows = [], []
        for part, record in zip(parts, result.tasks, strict=True):
            row = GraphRow(record.name, part.calls, part.seconds / total, part.seconds, record.error or None)
            if record.status == "done" and record.winner:
                report = json.loads((out / record.name / "optimization_report.json").read_bytes())
                row = replace(row, **{key: report[key] for key in _REPORTED})
                bundle = bundle_of(out / record.name, binding=part.binding, original=part.original)
                if cause := _unsound(bundle):
                    row = replace(row, detail=cause)
                else:
                    bundles.append(bundle)
            if row.detail:
                warnings.warn(f"{record.name} is left as it was: {row.detail}", stacklevel=3)
            rows.append(row)
        served = {bundle.binding.pattern.skeleton for bundle in bundles if bundle.binding.pattern}
        left_alone = tuple(sorted(self._skeletons - served))
        return [replace(each, binding=replace(each.binding, left_alone=left_alone)) for each in bundles], rows

    def _graph_part(self, path: Path, graph: GraphTask, settings: Settings) -> _Part:
        task = replace(load_task(path, settings), backward=graph.backward)
        if graph.uses_tf32 and task.precision == "reference":  # the user has turned it on, and the skeleton says so
            task = replace(task, precision="tf32")
        binding = Binding("graph", tuple(sorted(self._seen.entries)), graph.pattern)
        return _Part(task, binding, graph.seconds, graph.calls, graph.model)

    def _recurrent_parts(self, settings: Settings, out: Path) -> list[_Part]:
        parts: dict[str, _Part] = {}
        for path, layer in self._recurrent.items():
            calls, seconds = self._seen.recurrent_times[path]
            name = f"{layer.name}_{digest(layer.description)[:8]}"
            if name not in parts:
                try:
                    task = replace(load_task(layer.write(out / name), settings), name=name)
                except InputError as error:
                    warnings.warn(f"{path} is left as it was: {error}", stacklevel=4)
                    continue
                parts[name] = _Part(task, Binding("module", ()), 0.0, 0)
            part = parts[name]
            part.binding = replace(part.binding, entries=(*part.binding.entries, path))
            part.seconds, part.calls = part.seconds + seconds, part.calls + calls
        return list(parts.values())


def _unsound(bundle: Bundle) -> str:
    """A match compares the inputs that a graph is seen to change, so it must change no other."""
    pattern = bundle.binding.pattern
    if pattern is None:
        return ""
    known = {pattern.inputs[place].path for place in (*pattern.written, *pattern.weights, *pattern.buffers)}
    unseen = sorted(set(bundle.info.conditions.written) - known)
    return f"it changes {', '.join(unseen)} in a way that its graph does not show" if unseen else ""
