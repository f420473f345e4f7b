"""Loads a bundle's variants as code, and puts the exported file's own guard before those that need it."""

from __future__ import annotations

import ast
import types
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from kopt.backend.flat_model import module_from
from kopt.backend.tally import Tally
from kopt.errors import InputError
from kopt.export import baselines
from kopt.export.entry import Route, Subject, ending, without_class
from kopt.export.runtime.module_guard import _ModuleGuard
from kopt.hw import cpu
from kopt.records import Bundle, Task, Variant
from kopt.records.bundle import ORIGINAL
from kopt.source.splice import Section


class Variants:
    """`original` stands for the task: it has the `Model` that the variants' sources import."""

    def __init__(self, bundle: Bundle, original: types.ModuleType) -> None:
        self.bundle, self.original = bundle, original
        self._task = Task(bundle.name, "", "", precision=bundle.precision, backward=bundle.backward)
        self._loaded: dict[str, Any] = {}

    def load(self, variant: Variant) -> tuple | type | None:
        """What serves its part: the runtime's variants, a free-form class, or None for the original as it stands."""
        source = variant.source
        if source is None:
            source = baselines.source_of(variant.baseline or "", self._task, self.bundle.info)
            source = source and f"from {ORIGINAL} import Model\n{source}"
        if source and source not in self._loaded:
            if variant.source and self.bundle.info.device.kind == "cpu":
                cpu.activate()
            try:
                self._loaded[source] = module_from(without_class(source), {ORIGINAL: self.original}).ModelNew
            except ImportError as error:
                raise InputError(f"The saved kernels of {self.bundle.name} cannot be loaded: {error}") from error
        return self._loaded[source] if source else None

    @property
    def uses_tf32(self) -> bool:
        return baselines.uses_tf32(self._task, self.bundle.info)

    @cached_property
    def _guard_arguments(self) -> tuple[tuple, dict[str, Any]]:
        """Those that the exported file gives to `with_guard`."""
        bundle, scope, routes = self.bundle, {}, []
        for number, variant in enumerate(bundle.variants):
            name = f"variant_{number}"
            loaded = scope[name] = self.load(variant)
            given = tuple(f"{name}[{index}]" for index in range(len(loaded))) if isinstance(loaded, tuple) else ()
            routes.append(Route(variant.bounds, loaded and name, given))  # type: ignore[arg-type]
        baseline = None if bundle.winners else bundle.variants[-1].baseline
        text = ending(Subject(self._task, bundle.info, bundle.audit, baseline), Section(""), "", routes)
        *statements, entry = ast.parse(text).body
        assert isinstance(entry, ast.ClassDef)
        exec(compile(ast.Module(statements, []), "<kopt>", "exec"), scope)
        arguments: tuple = eval(ast.unparse(entry.decorator_list[0]), scope | {"with_guard": lambda *a, **k: (a, k)})
        return arguments

    @property
    def construct(self) -> Callable[[torch.nn.Module], None] | None:
        """Where a free-form class is among them: what builds a `Model` in such a way that it can have a twin."""
        (verified, *_), options = self._guard_arguments
        construct = options.get("construct")
        return construct and (lambda module: construct(module, self.original.Model, verified, (), {}))

    def guard(self, module: torch.nn.Module, tally: Tally, frozen: bool) -> Guarded:
        """`module` is a `Model`."""
        (verified, *variants), options = self._guard_arguments
        guard = options.get("guard_type", _ModuleGuard)(tally.name, module, self.original.Model, variants, verified)
        guard.always_frozen = frozen
        return Guarded(guard, tally)


class Guarded:
    """A module's guard that reports to a tally."""

    def __init__(self, guard: Any, tally: Tally) -> None:
        self._guard, self._tally = guard, tally
        reasons = guard.reasons

        def count(reason: str, advice: str) -> None:
            reasons[reason] += 1  # the guard asks whether a call is its first
            tally.miss(reason, advice)

        guard.count = count

    def __call__(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        before = self._guard.fast_calls
        result = self._guard.run(args, kwargs)
        if self._guard.fast_calls != before:
            self._tally.hit()
        return result

    def falls_back_on(self, other: Guarded) -> None:
        """Only the last of such a chain counts a miss."""
        own = self._guard.fall_back

        def fall_back(reason: str, advice: str, args: tuple, kwargs: dict[str, Any]) -> Any:
            return other(args, kwargs) if advice else own(reason, advice, args, kwargs)

        self._guard.fall_back = fall_back

    def refusal(self) -> tuple:
        """A reason and advice, if the module is not as it was verified."""
        return self._guard.inspect()  # type: ignore[no-any-return]

    def release(self) -> None:
        """Lets go of weights that the module no longer has."""
        if self._guard.watch and not self._guard.watch.holds():
            self._guard.forget()
