"""`torch.compile(model, backend="kopt", options={"kernels": FOLDER})`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from kopt.errors import InputError
from kopt.records import digest
from kopt.store.bundles import load_bundles

if TYPE_CHECKING:
    from kopt.backend.compiler import Compiler
    from kopt.backend.tally import Tally

NAME = "kopt"
# Dynamo shares graphs among all that it compiles with equal options, so they share a compiler, and its counts.
_COMPILERS: dict[tuple, tuple[str, Compiler]] = {}


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    kernels: Any
    strict: bool = False
    frozen_weights: bool = False

    @property
    def key(self) -> tuple:
        return Path(self.kernels).expanduser().absolute(), self.strict, self.frozen_weights


def kopt_backend(module: Any, example_inputs: Any, options: Any = None, mode: str | None = None) -> Callable:
    from kopt.backend.compiler import Compiler
    from kopt.backend.tally import Tally

    try:
        key = folder, strict, frozen = msgspec.convert(options or {}, _Options).key
    except (msgspec.ValidationError, TypeError) as error:
        raise InputError(f'The kopt backend takes options={{"kernels": FOLDER}}, a saved result: {error}') from None
    bundles = list(load_bundles(folder).values())
    content = digest(repr(bundles))
    if _COMPILERS.get(key, ("",))[0] != content:
        _COMPILERS[key] = content, Compiler(bundles, Tally(f"The graph compiled with {folder.name}", strict), frozen)
    return _COMPILERS[key][1](module, example_inputs)


def register() -> None:
    """An installed kopt is also found by its entry point."""
    from torch._dynamo.backends import registry

    if NAME not in registry._COMPILER_FNS:
        registry.register_backend(kopt_backend, NAME)


def tally_of(compiled: Any) -> Tally | None:
    """Of a module that torch.compile has wrapped with this backend."""
    backend = getattr(getattr(compiled, "__dict__", {}).get("dynamo_ctx"), "callback", None)
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend  # type: ignore[union-attr]
    if getattr(backend, "compiler_fn", None) is not kopt_backend:
        return None
    known = _COMPILERS.get(_Options(**backend.kwargs["options"]).key)  # type: ignore[union-attr]
    return known and known[1].tally  # type: ignore[return-value]
