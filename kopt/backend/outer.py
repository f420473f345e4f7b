"""Keeps the kernels where torch.compile(fullgraph=True) or torch.export traces a model that has them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo.utils import _get_error_on_graph_break
from torch._higher_order_ops.utils import setup_compilation_env

from kopt.backend.compiler import Compiler
from kopt.backend.hooks import Hook
from kopt.backend.tracer import Tracer

_SPAN = "kopt_span"


def needs_whole_graph(translator: Any) -> bool:
    return bool(translator.one_graph or translator.export or _get_error_on_graph_break())


class TracedSpans:
    """The outer Dynamo traces the original, and so guards it. Before its backend runs, those calls are replaced."""

    def __init__(self, output: Any) -> None:
        self._output, self._backend = output, output.compiler_fn
        self._open: list[tuple[Compiler, set[fx.Node]]] = []
        self._compilers: list[Compiler] = []

    @staticmethod
    def of(translator: Any) -> TracedSpans:
        output = translator.output
        if not isinstance(output.compiler_fn, TracedSpans):
            output.compiler_fn = TracedSpans(output)
        return output.compiler_fn  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def begin(self, compiler: Compiler) -> None:
        self._open.append((compiler, set(self._output.root_tracer.graph.nodes)))

    def end(self) -> None:
        compiler, before = self._open.pop()
        if not any(compiler is outer for outer, _ in self._open):
            for node in set(self._output.root_tracer.graph.nodes) - before:
                node.meta.setdefault(_SPAN, len(self._compilers))  # the backend may be given a copy of the graph
            self._compilers.append(compiler)

    def __call__(self, module: fx.GraphModule, example_inputs: Any) -> Any:
        for span, compiler in enumerate(self._compilers):
            compiler.as_operators(module, {node for node in module.graph.nodes if node.meta.get(_SPAN) == span})
        return self._backend(module, example_inputs)


def call_while_exporting(compiler: Compiler, hook: Hook, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Non-strict export runs the model's Python on fake tensors. Dynamo is entered as for `torch.cond`."""
    with setup_compilation_env() as eager:

        def backend(module: fx.GraphModule, example_inputs: Any) -> Callable:
            compiler.as_operators(module)
            return torch._dynamo.lookup_backend(eager)(module, example_inputs)  # type: ignore[no-any-return]

        tracer = Tracer(backend, as_users_do=True)
        try:
            return tracer(hook.earlier, hook.module, args, kwargs)
        finally:
            tracer.close()
