"""Saved kernels without a campaign: each recorded graph gets its first seed, made in this process and not audited."""

import contextlib
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from kopt.api.parts import Parts
from kopt.backend.recording.files import save_recordings
from kopt.backend.recording.session import survey
from kopt.export.bundles import make_bundle
from kopt.hw import cpu
from kopt.judge.reference.conditions import conditions_of
from kopt.judge.task import dropout, tasks
from kopt.records import Device, Task, TaskInfo, Variant, digest
from kopt.records.pattern import Binding
from kopt.synth.codegen.assemble import Draft, seed_source
from kopt.synth.codegen.program import Program
from kopt.synth.tracing import trace_task


def plain_seed(loaded):
    """Torch calls alone, with all that depends only on weights prepared once. It needs no compiler."""
    program = Program(loaded.task.source)
    return seed_source([Draft.plain(graph, program) for graph in trace_task(loaded, contextlib.nullcontext)])


def recorded(model, run, max_length=None):
    seen = survey(model, run)
    # On a busy machine one graph may seem to take all the time.
    with mock.patch("kopt.api.parts.LEAST_SHARE", 0), contextlib.ExitStack() as exits:
        return Parts(model, run, seen, max_length, exits), seen


def bundles_for(model, run, seed=plain_seed, max_length=None, **variant):
    parts, seen = recorded(model, run, max_length)
    with tempfile.TemporaryDirectory() as folder:
        files = {Path(folder, f"{graph.name}.py"): graph for graph in parts.graphs}
        save_recordings({path: (graph.examples, graph.weights) for path, graph in files.items()}, Path(folder))
        return [
            replace(
                _bundle(path, graph, seed, variant),
                binding=Binding("graph", tuple(sorted(seen.entries)), graph.pattern),
                original=graph.model,
            )
            for path, graph in files.items()
        ]


def _bundle(path, graph, seed, variant):
    task = Task(graph.name, str(path), graph.source, backward=graph.backward)
    device = Device("cpu", "Test processor")
    if graph.device.type == "cuda":
        device = Device("cuda", "Test GPU", arch="sm_{}{}".format(*torch.cuda.get_device_capability()))
    else:
        cpu.activate()
    with mock.patch.object(dropout.FunctionalDropout, "turn_off"), torch.no_grad():
        loaded = tasks.load(task, graph.device)
        conditions = conditions_of(loaded.reference(), lambda: loaded.inputs(0))
        info = TaskInfo(
            device,
            {"eager": 1.0},
            inputs=loaded.draw(0).specs(),
            mode="eval",
            workload=loaded.workload,
            computation=digest(graph.model),
            conditions=conditions,
        )
        return make_bundle(task, info, [Variant(source=seed and seed(loaded), **variant)])
