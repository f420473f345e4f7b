"""Errors that reach the user. Each carries the exit code of the command that it ends.

KoptError
├── InputError       bad files, flags or settings
├── UnfitTask        the task cannot tell a right kernel from a wrong one
├── Stopped          the surroundings ended the run, which can be resumed
├── FellBack         with `strict=True`, a call that saved kernels cannot serve
└── WorkerFault      the infrastructure failed, through no fault of a candidate

A candidate's failure is not an error: it is a `kopt.records.Failure`.
"""


class KoptError(Exception):
    exit_code = 2


class InputError(KoptError, ValueError):
    exit_code = 2


class UnfitTask(KoptError):
    exit_code = 3

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


class Stopped(KoptError):
    exit_code = 4


class FellBack(KoptError, RuntimeError):
    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason  # as in `kopt.stats`

    def __str__(self) -> str:
        return str(self.args[1])


class WorkerFault(KoptError):
    exit_code = 4
