"""Has a worker run an operator's tests, unless their calls are on the disk already."""

from __future__ import annotations

import shutil
import tempfile
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from pathlib import Path

import msgspec

from kopt.engine.phases import enter_phase
from kopt.engine.pools.local.device_judge import answer_of
from kopt.engine.pools.local.processes import ForkServer, Placement, WorkerGone, WorkerKilled
from kopt.engine.pools.local.spawner import Spawner
from kopt.errors import InputError, UnfitTask
from kopt.hw.worker import messages
from kopt.records import Task, digest
from kopt.records.calls import CHOICE_FILE, ChosenCalls
from kopt.source.neighbours import neighbour_digests
from kopt.source.operators import with_entry
from kopt.store.files import write_atomically, writing

_LIMIT_S = 900.0
_MEMORY_BYTES = 2**31
_MOST_CRASHES = 4


async def with_calls(task: Task, fork_server: ForkServer, placement: Placement, exits: AsyncExitStack) -> Task:
    """The task with its entry, and with the folder of the calls that were chosen."""
    if task.calls is None:
        return task
    home = Path(task.calls or exits.enter_context(tempfile.TemporaryDirectory(prefix="kopt-calls-"))).absolute()
    folder = home / digest(repr([task.text, task.entry, neighbour_digests(task), placement.device.kind]))
    task = replace(task, calls=str(folder))
    if not (folder / CHOICE_FILE).exists():
        with writing(folder):
            for outdated in set(home.glob("*")) - {folder}:
                shutil.rmtree(outdated, ignore_errors=True)
            folder.mkdir(parents=True, exist_ok=True)
        enter_phase("running the file's tests")
        with closing(Spawner(fork_server, task, placement.cores)) as spawner:
            chosen = await _choose(spawner, placement)
        write_atomically(folder / CHOICE_FILE, msgspec.json.encode(chosen))
        for unused in set(folder.glob("*.pt")) - {folder / f"{n}.pt" for n in (*chosen.examples, *chosen.others)}:
            unused.unlink()
    return with_entry(task, msgspec.json.decode((folder / CHOICE_FILE).read_bytes(), type=ChosenCalls).entry)


async def _choose(spawner: Spawner, placement: Placement) -> ChosenCalls:
    """After a crash, another worker goes on with the calls that were saved until then."""
    path, crashes = spawner.task.path, dict[str, str]()
    while len(crashes) < _MOST_CRASHES:
        worker = await spawner.spawn("referee", placement)
        try:
            job = messages.Record(tuple(crashes))
            chosen: ChosenCalls = answer_of(await worker.ask(job, _LIMIT_S, memory=_MEMORY_BYTES)).chosen
            return replace(chosen, notes=(*chosen.notes, *crashes.values())[: len(chosen.notes) + 1])
        except WorkerKilled:
            raise
        except WorkerGone as error:
            if worker.risking in crashes:
                break
            crashes[worker.risking] = f"{path} crashes on its own inputs: {error}"
        except (InputError, UnfitTask):
            if not crashes:
                raise
            break
        except TimeoutError:
            raise InputError(f"the tests of {path} do not finish within {_LIMIT_S:g} s") from None
        except RuntimeError as error:  # the rest of a batch can go on
            cause = str(error).strip().rpartition("\n")[2]
            raise InputError(f"{path} does something that kopt cannot handle: {cause}") from error
        finally:
            worker.end()
    raise InputError(next(iter(crashes.values())))
