"""The two ways in which a kernel fails to build here without being wrong."""

from kopt.errors import InputError


class UnsupportedOp(NotImplementedError):
    """The kernel is valid Triton, but uses something that this backend cannot compile."""

    def __init__(self, op: str) -> None:
        super().__init__(op)
        self.op = op

    def __str__(self) -> str:
        return f"unsupported on the CPU backend: {self.op}"


class MissingCompiler(InputError):
    """No usable C compiler was found."""


class BadIndex(IndexError, RuntimeError):
    """A kernel was given an index out of range. Torch raises one or the other, depending on the operator."""
