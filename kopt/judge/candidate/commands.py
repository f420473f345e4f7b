"""What a referee asks of a runner, and what the runner answers."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from kopt.hw.worker.messages import Message
from kopt.judge.task.stopwatch import Round, Sample
from kopt.records import Failure, KernelUse, Mode, TensorSpec

# A tensor after a call: ("output", path), which covers new parts of the arguments; ("input", index); ("state", name).
Key = tuple[Literal["output", "input", "state"], str | int]


class Attach(Message, frozen=True):
    """The first message. It follows the shared buffer's file descriptor."""

    size: int
    on_gpu: bool


class Load(Message, frozen=True):
    """Build the candidate, or with no source the reference. The answer describes its `state_dict`."""

    source: str | None
    dropout_seed: int | None = None  # with one, dropout is on, and each call starts from it


class SetMode(Message, frozen=True):
    mode: Mode


class TakeWeights(Message, frozen=True):
    """Weights come in groups, so that no second copy of them all is needed."""

    specs: tuple[TensorSpec, ...]
    is_last: bool
    silently: bool = False  # as a fused optimiser writes them: no hook runs, and no version counter moves


class TakeStartState(Message, frozen=True):
    specs: tuple[TensorSpec, ...]


class TakeInputs(Message, frozen=True):
    frame: bytes
    specs: tuple[TensorSpec, ...]
    same_addresses: bool = False


class Call(Message, frozen=True):
    """One watched call."""

    classify: bool = False  # find out which kernels do more than copy
    is_first: bool = False
    hold_all_but: tuple[str, ...] | None = None  # keep the other results, to see whether later calls touch them
    redzones: bool = True  # torch.compile does not compile under them
    tunes: bool = True  # or else an operator's autotuners take their first configurations, as for its answers


class CallMuted(Message, frozen=True):
    """A call in which the kernels that compute do not run."""


class Time(Message, frozen=True):
    plan: Round
    stateful: bool


class TimeKernels(Message, frozen=True):
    pass


class MeasureMemory(Message, frozen=True):
    """With a source, it first replaces the candidate, and sees what a new one keeps after its first calls."""

    source: str | None = None


class DescribeState(Message, frozen=True):
    names: tuple[str, ...]


class Give(Message, frozen=True):
    keys: tuple[Key, ...]


class DropHeld(Message, frozen=True):
    free_memory: bool = False


class CheckSeal(Message, frozen=True):
    pass


class Forget(Message, frozen=True):
    """Drop the candidate and all its tensors."""

    free_memory: bool = False


Setup = Load | SetMode | TakeWeights | TakeStartState | TakeInputs | DropHeld | Forget
Command = Setup | Call | CallMuted | Time | TimeKernels | MeasureMemory | DescribeState | Give | CheckSeal


class Seen(Struct, frozen=True):
    """What a call returned and did to its arguments, as far as that is not in the values."""

    container: str = ""
    structure: tuple[TensorSpec, ...] = ()
    effects: tuple[TensorSpec, ...] = ()
    launches: int = 0
    replays: int = 0
    computing: int = 0  # kernels seen, in any call, to do more than copy

    @property
    def ran_kernels(self) -> bool:
        return bool(self.launches or self.replays)


class Answer(Message, frozen=True):
    failure: Failure | None = None
    specs: tuple[TensorSpec, ...] = ()
    seen: Seen = Seen()
    samples: tuple[Sample, ...] = ()
    kernels: tuple[KernelUse, ...] = ()
    peak_bytes: int = 0
    kept_bytes: int = 0


class BufferTurn(Message, frozen=True):
    """The runner is done with the shared buffer's present contents."""
