"""What only a run of the reference tells an LLM: its layers, its inputs' values and its kernels' times."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from kopt.export.runtime.flatten import arguments_by_path
from kopt.judge.task.loading import TASK_MODULE

PROFILED_CALLS = 3
_MOST_VALUES = 16
# torch's own modules whose names do not say all that they compute.
_COMPOSITES = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def hides_layers(model: nn.Module) -> bool:
    """Whether some of its forward pass is code that the task's file does not hold."""
    return any(isinstance(part, _COMPOSITES) or _is_foreign(type(part).forward) for part in model.modules())


def layers_of(model: nn.Module) -> str:
    """Its tree, and each foreign `forward` with the methods and the functions beside it that it names."""
    quotes: dict[Callable, str] = {}
    for kind in dict.fromkeys(type(part) for part in model.modules()):
        pending = [inspect.unwrap(kind.forward)]
        for function in pending:
            if function not in quotes and _is_foreign(function):
                quotes[function] = _quote(function)
                pending += _named_by(function, kind)
    tree = textwrap.indent(repr(model), "# ")
    return "\n\n".join(filter(None, [tree, *quotes.values()]))


def _is_foreign(function: Any) -> bool:
    module = getattr(inspect.unwrap(function), "__module__", None) or TASK_MODULE
    return module != TASK_MODULE and not module.startswith("torch.")


def _named_by(function: Any, kind: type) -> Iterator[Callable]:
    for name in function.__code__.co_names if inspect.isfunction(function) else ():
        for found in (inspect.getattr_static(kind, name, None), function.__globals__.get(name)):
            if inspect.isfunction(found) and found.__module__ == function.__module__:
                yield inspect.unwrap(found)


def _quote(function: Any) -> str:
    try:
        source = textwrap.dedent(inspect.getsource(function))
    except (OSError, TypeError):
        return ""
    code = re.sub(r'(?m)^ *r?"""(?s:.*?)""" *\n|^ *#.*\n|^ *\n', "", source)
    return f"# {function.__qualname__}\n{code.rstrip()}"


def values_of(args: Any, kwargs: Any) -> dict[str, str]:
    leaves = arguments_by_path(args, kwargs).items()
    tensors = [(path, leaf) for path, leaf in leaves if torch.is_tensor(leaf) and leaf.numel()]
    return {path: _spread(tensor) for path, tensor in tensors[:_MOST_VALUES] if not tensor.is_complex()}


def _spread(tensor: torch.Tensor) -> str:
    values = tensor if tensor.itemsize > 1 else tensor.half()
    low, high = (each.item() for each in torch.aminmax(values))
    if tensor.dtype == torch.bool or (not tensor.is_floating_point() and (low, high) == (0, 1)):
        return f"{values.count_nonzero().item() / values.numel():.0%} ones"
    if not tensor.is_floating_point():
        return f"{int(low)} to {int(high)}"
    return f"{low:.2g} to {high:.2g}"


def kernel_times(call: Callable[[], Any]) -> tuple[tuple[str, int, float], ...]:
    """The GPU kernels of a call that has run before, the slowest first. Every later launch in the process is slower."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_CALLS):
            call()
        torch.cuda.synchronize()
    times: dict[str, list[float]] = defaultdict(list)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name].append(event.device_time / 1e3)
    launches: Counter[str] = Counter()
    ms: dict[str, float] = defaultdict(float)
    for name, each in times.items():
        count = max(len(each) // PROFILED_CALLS, 1)
        launches[_short_name(name)] += count
        ms[_short_name(name)] += min(
            sum(each[start : start + count]) for start in range(0, len(each) - count + 1, count)
        )
    return tuple((name, launches[name], ms[name]) for name in sorted(ms, key=ms.__getitem__, reverse=True))


def _short_name(kernel: str) -> str:
    """A C++ kernel's name without its namespaces and parameters, and with the first words of its template's."""
    name = re.sub(r"^void |(\w+|\(anonymous namespace\))::", "", kernel)
    stem, _, rest = name.partition("<")
    words = [word for word in re.findall(r"[A-Za-z_]\w{7,}", rest) if not word.startswith(("gpu_kernel", "TensorIter"))]
    return f"{stem.partition('(')[0]}{f'<{words[0]}>' if words else ''}"[:100]
