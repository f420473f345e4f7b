"""An operator's answers. A kernel checks nothing, so its original runs between guards, as its candidates will."""

from __future__ import annotations

import random
import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from kopt.errors import UnfitTask
from kopt.judge.candidate.launches import Watch, Watcher
from kopt.judge.candidate.redzones import NAN_BYTE, RedZones, is_capturing
from kopt.judge.reference import compare
from kopt.judge.reference.compare import Expected, Tally
from kopt.judge.reference.oracle import Oracle
from kopt.judge.reference.outcomes import Case, Outcome
from kopt.judge.reference.risks import kernel_limit
from kopt.judge.reference.runs import Under
from kopt.judge.reference.weights import Weights
from kopt.judge.task.autotuning import untuned
from kopt.judge.task.loading import TASK_MODULE, Rejection
from kopt.judge.task.tasks import LoadedTask
from kopt.judge.task.values import Inputs, flat, span, synchronize
from kopt.records import Mode, Task
from kopt.records.calls import SeenLaunch

# Processor seconds for each thread. While a kernel spins on a GPU, no task of a batch can be timed.
_LAUNCH_LIMIT_S = {"cuda": 15.0, "cpu": 120.0}


class StraysOutside(UnfitTask):
    """The original reads or writes outside a tensor."""


@dataclass
class LaunchLog(Watch):
    """Waits for each kernel, so that a fault is raised at the line that launched it."""

    computing: set[str] = field(default_factory=set)
    seen: list[tuple[Any, int]] = field(default_factory=list)
    limit_s: float = 0.0

    @classmethod
    def of(cls, task: Task, device: torch.device) -> LaunchLog:
        return cls(limit_s=(task.timeout_s or _LAUNCH_LIMIT_S[device.type]) * torch.get_num_threads())

    def launch(self, kernel: Any, launcher: Callable[..., Any], args: Sequence[Any]) -> Any:
        self.launches += 1
        frames = traceback.walk_stack(None)
        line = next((line for frame, line in frames if Path(frame.f_code.co_filename).name.startswith(TASK_MODULE)), 0)
        if (kernel, line) not in self.seen:
            self.seen.append((kernel, line))
        with kernel_limit(self.limit_s):
            result = launcher(*args)
            if torch.cuda.is_initialized() and not is_capturing():
                torch.cuda.synchronize()
        return result


@dataclass(frozen=True)
class _Guarded(Inputs):
    zones: RedZones
    edge_byte: int

    def copy(self) -> Inputs:
        copies = []
        for label, tensor in zip(self.labels(), self.tensors, strict=True):
            copies.append(self.zones.allocate(tensor.shape, tensor.stride(), tensor.dtype, label, self.edge_byte))
            span(copies[-1]).copy_(span(tensor))
        return self.holding(copies)


class OperatorOracle(Oracle):
    def __init__(self, loaded: LoadedTask) -> None:
        super().__init__(loaded)
        self.takes_locks = False  # then other integers could leave it waiting for ever
        self._unwritten: set[str] = set()
        self._watcher, self._log = Watcher(), LaunchLog.of(loaded.task, loaded.device)

    def observe(self, examples: Sequence[Inputs]) -> tuple[SeenLaunch, ...]:
        """Learn from its first calls what the original launches, how it rounds, and whether it draws numbers."""
        log = self._log = LaunchLog.of(self.loaded.task, self.loaded.device)
        states = _generator_states(self.loaded.device)
        for inputs in examples:
            self.run(inputs, self.weights)
        if not log.launches:
            raise self._rejected("It launches no Triton kernel on these inputs.")
        self.loaded.examples.seeds_calls |= states != _generator_states(self.loaded.device)
        code = "\n".join(str(kernel.asm.get("ttir", "")) for kernel, _ in log.seen)
        self.takes_locks = "scf.while" in code and "tt.atomic" in code
        # An original that rounds to TF32 or to half precision on the way allows its candidates the same.
        uses = {
            "tf32": self.loaded.device.type == "cuda" and re.search(r"inputPrecision = tf32 : tensor<\w+xf32>", code),
            "fp16": re.search(r"arith\.truncf .* to \S*\bf16|arith\.truncf .*xf16>", code),
            "bf16": re.search(r"arith\.truncf .* to \S*bf16", code),
        }
        floors = [floor for name, floor in compare.LOOSENED_FLOORS.items() if uses.get(name)]
        self.floors = replace(self.floors, least=max([self.floors.least, *floors]))
        return tuple(_described(kernel, line) for kernel, line in log.seen)

    def run(self, inputs: Inputs, weights: Weights, mode: Mode | None = None, under: Under | None = None) -> Outcome:
        return self._run_guarded(inputs)

    def _run_guarded(self, inputs: Inputs, *, nan_buffers: bool = False, nan_edges: bool = False) -> Outcome:
        zones = RedZones(self.loaded.device, finite=not nan_buffers, wide_inputs=True)
        guarded = _Guarded(inputs.frame, inputs.tensors, zones, NAN_BYTE if nan_edges else 0)
        with untuned(), self._watcher.watching(self._log):
            outcome = super().run(guarded, self.weights, None, lambda _: zones)
        synchronize(self.loaded.device)
        try:
            zones.check()
        except Rejection as rejection:
            raise self._rejected(rejection.failure.detail, StraysOutside) from None
        return outcome

    def _precise(self, inputs: Inputs, own: Outcome, case: Case) -> dict[Any, Tensor]:
        """A second run shows how much the result moves by itself, as it does with atomic adds."""
        again = self._run_guarded(inputs, nan_edges=True).tensors()
        if key := self._first_difference(own.tensors(), again):
            again = self._run_guarded(inputs).tensors()
            if not self._first_difference(own.tensors(), again):
                name = key[1] if key[0] == "output" else f"what it writes to {inputs.labels()[key[1]]}"
                raise self._rejected(
                    f"A kernel reads outside its inputs, and {name} depends on what lies there. "
                    "Mask its loads, or check the sizes and indices that it is given.",
                    StraysOutside,
                )
        return again

    def _first_difference(self, one: dict[Any, Tensor], other: dict[Any, Tensor]) -> Any:
        for key in one | other:
            if key not in one or key not in other or one[key].shape != other[key].shape:
                return key
            if Tally.of(compare.expect("", one[key], one[key], self.floors), other[key]).failure():
                return key
        return None

    def _expectations(self, inputs: Inputs, own: Outcome, case: Case, usual: Case | None = None) -> dict[Any, Expected]:
        """Elements that it leaves as `torch.empty` made them have no right value."""
        expectations = super()._expectations(inputs, own, case, usual)
        results, poisoned = own.tensors(), self._run_guarded(inputs, nan_buffers=True).tensors()
        for key, expected in expectations.items():
            if key not in poisoned or poisoned[key].shape != results[key].shape:
                continue
            other = flat(poisoned[key]).to(expected.answer)
            if expected.exact:
                undefined = (other != expected.answer) & (flat(results[key]) == expected.answer)
            else:
                undefined = other.isnan() & ~expected.answer.isnan()
            if bool(undefined.any()):
                expectations[key] = compare.leaving_out(expected, undefined)
        masks = {each.spec.path: each.undefined for each in expectations.values() if each.undefined is not None}
        if masks and len(masks) == len(expectations) and all(bool(mask.all()) for mask in masks.values()):
            raise self._rejected("Its result is never written, or is added to a buffer from `torch.empty`.")
        for path in sorted(masks.keys() - self._unwritten):
            self._unwritten.add(path)
            self.warnings.append(f"The original leaves elements of {path} unwritten, and those are not compared.")
        return expectations

    def _rejected(self, cause: str, kind: type[UnfitTask] = UnfitTask) -> UnfitTask:
        task = self.loaded.task
        return kind("original_rejected", f"The original `{task.entry}` of {task.path} is itself rejected. {cause}")


def _described(kernel: Any, line: int) -> SeenLaunch:
    names = kernel.src.fn.arg_names
    values = {names[path[0]]: getattr(v, "value", v) for path, v in kernel.src.constants.items() if len(path) == 1}
    values |= {option: getattr(kernel.metadata, option, None) for option in ("num_warps", "num_stages")}
    return SeenLaunch(kernel.src.fn.__name__, line, {name: v for name, v in values.items() if type(v) is int})


def _generator_states(device: torch.device) -> list[Any]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device.type == "cuda" else [])]
    return [random.getstate(), repr(numpy.random.get_state()[2:]), *(state.numpy().tobytes() for state in states)]
