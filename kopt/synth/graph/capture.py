"""Runs a module on fake tensors, and makes a graph of what it does."""

from __future__ import annotations

import builtins
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.modules import transformer

from kopt.export.runtime.flatten import arguments_by_path, map_tensors
from kopt.synth.graph.effects import Effects, NotCapturable
from kopt.synth.graph.host_values import int_that_keeps, scope_that_calls_int
from kopt.synth.graph.ir import Graph
from kopt.synth.graph.normalise import normalise
from kopt.synth.graph.recorder import Recorder
from kopt.synth.graph.shapes import leaves_of, sizes_in
from kopt.synth.graph.sizes import SYMBOLIC, SizeEnv, depends_on_data, smallest
from kopt.synth.graph.specs import spec_of
from kopt.synth.graph.state import attributes, faker, make_state_fake

__all__ = ["NotCapturable", "capture", "new_fake_mode"]

Around = Callable[[nn.Module, Recorder], AbstractContextManager[None]]


def new_fake_mode(sizes: SizeEnv | None = None) -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=sizes or SizeEnv(), static_shapes=True)


def capture(
    module: nn.Module,
    args: Any,
    kwargs: Any,
    fake_mode: FakeTensorMode,
    device: torch.device,
    *,
    past_shortcuts: bool = False,
    around: Around = lambda *_: nullcontext(),
) -> Graph:
    """The graph of `module(*args, **kwargs)`, with dropout off. The module is used up: its tensors become fake.

    What its Python asks about free sizes narrows the fake mode's `SizeEnv`. Meta tensors stand for those on `device`.
    A graph that goes `past_shortcuts` must be given to `confirm_shortcuts` and `confirm_skips`. The call runs within
    `around`.
    """

    scope: dict[str, Any] | None = None

    def record() -> Graph:
        graph = Graph(fx.Graph(), fake_mode, device, shortcuts=set() if past_shortcuts else None)
        return _record(graph, module, args, kwargs, around, scope)

    at_first = _layouts(module)
    try:
        graph = record()
    except NotCapturable as error:
        if not error.__cause__ or (scope := scope_that_calls_int(error.__cause__)) is None:
            raise
        graph = record()
    now = _layouts(module) if graph.rebinds else at_first
    if unsettled := [source for source, layout in now.items() if at_first.get(source) != layout]:
        # The first call builds a cache or a state. Later calls are the ones to speed up.
        graph = record()
        graph.unsettled = unsettled
    others = tuple(path for path, part in module.named_modules() if part.training != module.training)
    graph.modes = {"train" if module.training else "eval": others}
    if module.training and _serves_eval_mode(graph, module, record):
        graph.modes["eval"] = ()
    return graph


def _layouts(module: nn.Module) -> dict[str, Any]:
    return {source: repr(spec_of(item)) for source, item in attributes(module).items() if torch.is_tensor(item)}


def _serves_eval_mode(graph: Graph, module: nn.Module, record: Callable[[], Graph]) -> bool:
    modes = {part: part.training for part in module.modules()}
    if any(training and getattr(part, "running_mean", None) is not None for part, training in modes.items()):
        return False
    try:
        module.eval()
        other = record()
    except Exception:  # the other mode need not work at all
        return False
    finally:
        for part, training in modes.items():
            part.training = training
    return other.fingerprint() == graph.fingerprint()


def _record(
    graph: Graph, module: nn.Module, args: Any, kwargs: Any, around: Around, scope: dict[str, Any] | None
) -> Graph:
    fake_mode, device = graph.fake_mode, graph.device
    recorder = Recorder(graph, getattr(module.forward, "__globals__", {}))
    args, kwargs = map_tensors(faker(fake_mode, device), (tuple(args), kwargs))
    _declare_inputs(recorder, module, args, kwargs)
    make_state_fake(module, fake_mode, device)
    before = attributes(module)
    for source, item in before.items():
        if isinstance(item, torch.Tensor):
            if sizes_in(item):
                raise NotCapturable(f"forward keeps {source}, whose size is that of the last call")
            recorder.declare(item, source, "state")
    effects = Effects(args, kwargs)

    try:
        with (
            graph.sizes.noting() as guards,
            _tracing(module, recorder),
            nullcontext() if scope is None else mock.patch.dict(scope, int=int_that_keeps(recorder.counts_tokens)),
            fake_mode,
            torch.inference_mode(),
            recorder,
            around(module, recorder),
        ):
            result = module.forward(*args, **kwargs)  # its own hooks will run around the seed as well
    except GuardOnDataDependentSymNode as error:
        raise NotCapturable("what forward does depends on a tensor's values") from error

    graph.result, graph.changes = effects.describe(result), effects.changes()
    outputs = list(effects.outputs)
    for source, item in attributes(module).items():
        if isinstance(item, torch.Tensor) and item is not before.get(source):
            graph.rebinds.append(source)
            outputs.append(item)
        elif not isinstance(item, torch.Tensor) and (source not in before or repr(item) != repr(before[source])):
            raise NotCapturable(f"forward changes {source}, which is not a tensor")
    graph.forget_writers()
    graph.fx.output(tuple(recorder.nodes_of(outputs)))
    graph.sizes.narrow(guards)
    graph.sizes.narrow(_guards_against_emptiness(graph))
    normalise(graph)
    return graph


def _declare_inputs(recorder: Recorder, module: nn.Module, args: Any, kwargs: Any) -> None:
    """Names each input as `forward` does."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    roots = {f"args[{position}]": name for position, name in enumerate(names)}
    roots |= {f"kwargs[{name!r}]": name for name in kwargs}
    for path, item in arguments_by_path(args, kwargs).items():
        root, bracket, rest = path.partition("]")
        name = roots.get(root + bracket, root) + rest
        is_tensor = isinstance(item, torch.Tensor)
        recorder.graph.arguments[path] = recorder.declare(item, path, "input", name) if is_tensor else item


def _guards_against_emptiness(graph: Graph) -> list[Any]:
    """Recipes take a free size not to be 0, as that of `x[:, 1:]` may be. Such calls get a graph of their own."""
    env = graph.sizes
    tensors = [node.meta.get("val") for node in graph.fx.nodes] if env.free else []
    sizes = {size.node.expr: size for size in sizes_in(tensors) if not depends_on_data(size)}
    guards = [sympy.Ge(key, 1) for key, size in sizes.items() if smallest(size) < 1 <= env.value_at(size, env.example)]
    return [guard for guard in guards if env.domain.counterexamples(guard, env.example)]


@contextmanager
def _tracing(module: nn.Module, recorder: Recorder) -> Iterator[None]:
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    scopes = (getattr(inspect.unwrap(part.forward), "__globals__", {}) for part in module.modules())
    with ExitStack() as stack:
        torch.backends.mha.set_fastpath_enabled(False)  # or a transformer layer in eval mode is one opaque call
        stack.callback(torch.backends.mha.set_fastpath_enabled, was_enabled)
        stack.enter_context(mock.patch.object(FakeTensor, "tolist", lambda tensor: recorder.to_list(tensor)))
        stack.enter_context(mock.patch.object(FakeTensor, "numpy", lambda tensor: recorder.to_numpy(tensor)))
        stack.enter_context(mock.patch.object(FakeTensor, "__iter__", lambda tensor: recorder.rows_of(tensor)))
        stack.enter_context(mock.patch.object(torch.SymBool, "__bool__", lambda question: recorder.answer(question)))
        # It compares a mask with the causal one only to give a hint.
        stack.enter_context(
            mock.patch.object(transformer, "_detect_is_causal_mask", lambda _, hint=None, *size: bool(hint))
        )
        if recorder.graph.sizes.free:  # each of these would ask for a size's value
            stack.enter_context(mock.patch.object(FakeTensor, "contiguous", _contiguous))
            stack.enter_context(mock.patch.object(math, "sqrt", partial(_root, math.sqrt)))
            stack.enter_context(mock.patch.object(torch, "tensor", partial(_tensor, torch.tensor)))
        for scope in scopes:
            if "len" not in scope:
                scope["len"] = _length
                stack.callback(scope.pop, "len")
        yield


def _contiguous(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    return torch.ops.aten.contiguous.default(tensor, **options)


def _root(original: Callable[[Any], float], number: Any) -> Any:
    return torch.sym_sqrt(number) if isinstance(number, SYMBOLIC) else original(number)


def _tensor(original: Callable[..., torch.Tensor], data: Any, **options: Any) -> torch.Tensor:
    has_free_size = any(isinstance(each, SYMBOLIC) for each in leaves_of(data))
    return (torch._refs.tensor if has_free_size else original)(data, **options)


def _length(item: Any) -> Any:
    """The built-in `len` must return an int, which would fix a free size."""
    with suppress(IndexError):
        if isinstance(item, torch.Tensor):
            return item.shape[0]
    return builtins.len(item)
