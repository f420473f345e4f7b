"""The files in a task's folder. All are copies of what the store holds, for people to read."""

import re
import shutil
from pathlib import Path

from kopt.export.kernels_file import kernels_file
from kopt.export.operator_file import best_operator
from kopt.export.patch import change_patch
from kopt.records import Bundle, Reply, Request, Task, Trial, digest
from kopt.store import write_atomically
from kopt.store.bundles import bundle_folders, save_bundle

BEST_OPERATOR = "best_operator.py"
KERNELS = "kernels.py"
BUNDLE = "bundle"
PATCH = "change.patch"
CALLS = "calls"
_LONGEST_NAME = 100


def _file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.+]", "-", text)[:_LONGEST_NAME].lstrip(".")


class TaskFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write_exports(self, bundle: Bundle, task: Task) -> None:
        home = save_bundle(bundle, self.path / BUNDLE)
        for outdated in set(bundle_folders(home.parent)) - {home}:
            shutil.rmtree(outdated, ignore_errors=True)
        write_atomically(self.path / KERNELS, kernels_file(bundle, task))
        if patch := change_patch(bundle, task):
            write_atomically(self.path / PATCH, patch)
        else:
            (self.path / PATCH).unlink(missing_ok=True)
        write_atomically(self.path / BEST_OPERATOR, best_operator(bundle, task))

    def make(self) -> None:
        for name in ("code", "llm_io"):
            (self.path / name).mkdir(parents=True, exist_ok=True)

    def write_code(self, trial: Trial) -> None:
        assert trial.candidate is not None
        self._copy(f"code/{trial.number:05d}_{_file_name(trial.origin)}.py", trial.candidate.source)

    def write_prompt(self, key: str, request: Request) -> None:
        self._copy(self._exchange(key, "prompt"), f"# System\n\n{request.system}\n\n# User\n\n{request.prompt}\n")

    def write_reply(self, key: str, reply: Reply) -> None:
        self._copy(self._exchange(key, "reply"), reply.text or reply.error)
        if reply.reasoning:
            self._copy(self._exchange(key, "reasoning"), reply.reasoning)

    def write_flame_graph(self, svg: str) -> None:
        self._copy("flame_graph.svg", svg)

    @staticmethod
    def _exchange(key: str, part: str) -> str:
        name = _file_name(key)
        if name.replace("-", "/") != key:  # another key may have the same file name
            name = f"{name}-{digest(key)[:8]}"
        return f"llm_io/{name}.{part}.md"

    def _copy(self, name: str, text: str) -> None:
        write_atomically(self.path / name, text, durable=False)
