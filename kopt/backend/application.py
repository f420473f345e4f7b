"""Saved kernels, applied to one model."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator

from kopt.backend.compiler import Compiler
from kopt.backend.hooks import Hook, hook_of
from kopt.backend.modules import GuardedModule
from kopt.backend.outer import TracedSpans, call_while_exporting, needs_whole_graph
from kopt.backend.tally import Tally
from kopt.backend.tracer import Tracer
from kopt.records import Bundle


class Application:
    """It is the handler of the model's hooks. A copy has the same kernels, and counts anew."""

    def __init__(self, bundles: Sequence[Bundle], name: str, strict: bool = False, frozen: bool = False) -> None:
        self.bundles, self.frozen = tuple(bundles), frozen
        self.tally = Tally(name, strict)
        self._graph_entries = {
            path for each in bundles if each.binding.subject == "graph" for path in each.binding.entries
        }
        self._trains = any(each.backward for each in bundles)
        self._guarded: dict[str, GuardedModule] = {}  # by path

    def __reduce__(self) -> tuple:
        return Application, (self.bundles, self.tally.name, self.tally.strict, self.frozen)

    def attach(self, model: torch.nn.Module) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        paths = {path for bundle in self.bundles for path in bundle.binding.entries if path in modules}
        self._graph_entries |= set() if paths else {""}  # so that its calls are counted, and the user is told
        for path in sorted(paths or {""}):
            if not hook_of(modules[path]):
                Hook(modules[path], path, self)

    @cached_property
    def compiler(self) -> Compiler:
        return Compiler(self.bundles, self.tally, self.frozen)

    @cached_property
    def tracer(self) -> Tracer:
        return Tracer(self.compiler)

    def close(self) -> None:
        if "tracer" in vars(self):
            self.tracer.close()

    def call(self, hook: Hook, args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_exporting():
            return call_while_exporting(self.compiler, hook, args, kwargs)
        return self.tally.call(self._call, (hook, args, kwargs), {})

    def _call(self, hook: Hook, args: tuple, kwargs: dict[str, Any]) -> Any:
        if hook.path not in self._graph_entries:
            return self.guard_of(hook)(args, kwargs)
        # These would only be traced to no purpose.
        if (
            torch.is_grad_enabled()
            and not self._trains
            and any(each.requires_grad for each in hook.module.parameters())
        ):
            self.tally.miss("gradients", "the call needs gradients; call it under torch.no_grad()")
        elif torch._C._is_tracing() or torch.fx._symbolic_trace.is_fx_symbolic_tracing():
            self.tally.miss("tracing", "it is being traced; use torch.export or torch.compile, which keep the kernels")
        else:
            return self.tracer(hook.earlier, hook.module, args, kwargs)
        return hook.original(args, kwargs)

    def guard_of(self, hook: Hook) -> GuardedModule:
        guarded = self._guarded.get(hook.path)
        if guarded is None or guarded.kind is not type(hook.module):
            bundles = [bundle for bundle in self.bundles if hook.path in bundle.binding.entries]
            guarded = self._guarded[hook.path] = GuardedModule(hook, bundles, self.tally, self.frozen)
        return guarded

    def begin_traced_call(self, hook: Hook) -> bool:
        """Breaking another compiler's graph costs least: the call is then served as any other."""
        translator = InstructionTranslator.current_tx()
        if self.tally.is_counting and hook.path in self._graph_entries:
            return True  # it is a part of a larger call, which has graphs of its own
        if not needs_whole_graph(translator):
            return False
        TracedSpans.of(translator).begin(self.compiler)
        return True

    def end_traced_call(self, hook: Hook) -> None:
        translator = InstructionTranslator.current_tx()
        if not (self.tally.is_counting and hook.path in self._graph_entries):
            TracedSpans.of(translator).end()

    def release(self) -> None:
        for holder in (*self._guarded.values(), *(self.compiler.servers if "compiler" in vars(self) else ())):
            holder.release()
