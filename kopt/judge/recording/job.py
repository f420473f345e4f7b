"""The worker's side of a `Record` job."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kopt.errors import InputError
from kopt.hw.worker.channel import Channel, Lease
from kopt.hw.worker.messages import Record, Recorded, Spawn
from kopt.judge.candidate.launches import Watch, Watcher
from kopt.judge.candidate.redzones import is_capturing
from kopt.judge.recording.choice import choose
from kopt.judge.recording.recorder import Recording
from kopt.judge.recording.script import record
from kopt.judge.reference.risks import Risks
from kopt.judge.task import setup
from kopt.judge.task.compiling import give_way_while_compiling
from kopt.judge.task.values import synchronize

_TESTS = "its tests"


@dataclass
class _TakingTurns(Watch):
    """Lets other tasks' timings go first, between launches."""

    pause: Callable[[], None] = field(kw_only=True)

    def launch(self, kernel: Any, launcher: Callable[..., Any], args: Sequence[Any]) -> Any:
        if not is_capturing():
            self.pause()
        return launcher(*args)


def record_calls(spawn: Spawn, job: Record, engine: Channel, lease: Lease) -> Recorded:
    task, device, risks = spawn.task, setup.open_device(spawn), Risks(engine.send, job.left_out)
    assert task is not None
    give_way_while_compiling(lease)
    lease.change("shared")
    recording: Recording | None
    with Watcher().watching(_TakingTurns(set(), pause=lambda: lease.offer(lambda: synchronize(device)))):
        if not job.left_out:
            with risks.taking(_TESTS):
                recording = record(task, device)
        elif (recording := Recording.read(str(task.calls))) is None:
            raise InputError("its tests crashed before they had made a call")
        return Recorded(choose(task, recording, device, risks))
