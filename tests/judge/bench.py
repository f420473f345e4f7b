"""One pool of real workers for a whole test session, on the GPU if there is one."""

import itertools
import textwrap
from contextlib import ExitStack

from anyio.from_thread import start_blocking_portal

from kopt.config.settings import Settings
from kopt.engine.pools.local import open_local_workers
from kopt.records import Candidate, digest
from kopt.source.tasks import load_task

IMPORTS = "import torch\nimport triton\nimport triton.language as tl\nfrom torch import nn\n"


def python(*parts):
    return IMPORTS + "\n".join(map(textwrap.dedent, parts))


class Bench(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.numbers = itertools.count()
        self.evaluators, self.tasks = {}, {}
        self.portal = self.enter_context(start_blocking_portal())
        self.pool = self.enter(open_local_workers(Settings(threads=1), lazy_baselines=True))
        self.on_gpu = self.pool.devices[0].kind == "cuda"
        self.open_evaluator = ExitStack()
        self.callback(self.open_evaluator.close)

    def enter(self, manager, stack=None):
        return (stack or self).enter_context(self.portal.wrap_async_context_manager(manager))

    def evaluator(self, source, **settings):
        """The task's evaluator. It stays open until another task is asked for, so neighbouring tests share it."""
        key = (source, repr(settings))
        if key not in self.evaluators:
            self.open_evaluator.close()
            self.evaluators.clear()
            path = self.folder / f"task_{next(self.numbers)}.py"
            path.write_text(source)
            task = load_task(path, Settings(**settings))
            self.tasks[key] = task
            self.evaluators[key] = self.enter(self.pool.open(task, seeds=False), self.open_evaluator)
        return self.evaluators[key]

    def task(self, source, **settings):
        self.evaluator(source, **settings)
        return self.tasks[source, repr(settings)]

    def audit(self, task, candidate, *how, **settings):
        return self.portal.call(self.evaluator(task, **settings).audit, candidate, *how)

    def judge(self, task, candidate, *, structure=None, **settings):
        evaluator = self.evaluator(task, **settings)
        return self.portal.call(evaluator.measure, Candidate(candidate, structure or digest(candidate)))
