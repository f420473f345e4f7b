"""Host code that only allocates, takes views and launches Triton kernels is noted once, as straight-line code.

Unlike a graph, such a tape reads the inputs where they are and writes into new results, so it copies nothing.
"""

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import triton
from torch.utils import _pytree

from kopt.export.runtime.launch import _UNHEARD, _kernels_in, _listening, launch_directly
from kopt.export.runtime.memory import _allocator, _borrowed

_MOST_TAPES = 1024
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_VIEWS = {"as_strided", "view", "permute", "transpose", "t", "narrow", "select", "squeeze", "unsqueeze", "expand"}
_VIEWS |= {"slice", "alias", "chunk", "split", "split_with_sizes", "unbind", "unfold", "diagonal", "mT"}
_VIEWS |= {"reshape", "flatten", "unflatten", "contiguous", "movedim", "detach", "to", "__getitem__"}  # or copies
_QUERIES = {"__get__", "__len__", "size", "stride", "storage_offset", "numel", "dim", "is_contiguous", "element_size"}
_STREAM = object()


class _NoTape(Exception):
    """The function does something that a tape would not repeat."""


class _Tape(torch.overrides.TorchFunctionMode):
    """Notes a call, and runs none of its kernels. It refuses `data_ptr`, so no other kind of launch can escape it."""

    def __init__(self, function: Callable, inputs: Sequence, device: torch.device, pauses: bool) -> None:
        self.device, self.driver = device, triton.runtime.driver.active
        self.stream = self.driver.get_current_stream(device.index)
        self.lines: list[str] = []
        self.constants: list = []
        self.last_lines: dict[str, int] = {}  # that use each buffer
        self.buffers: dict[int, tuple] = {}  # by storage: a name, an address and a layout
        given = [*map(_borrowed, inputs)]  # so that no two share a storage, as later inputs may not
        self.parameters = [*map(self.note_buffer, given)]
        pause = {"before_writing": lambda: self.lines.append("before_writing()")} if pauses else {}
        try:
            _listening.tape = self
            with self:
                outputs = function(*given, **pause)
        finally:
            _listening.tape = None
        distinct = {id(each): each for each in outputs}
        for name, each in enumerate(distinct.values()):
            self.lines.append(f"result_{name} = {self.result(each)}")
        self.lines.append(f"return [{', '.join(f'result_{[*distinct].index(id(each))}' for each in outputs)}]")

    def __torch_function__(self, function: Any, kinds: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").partition(".")[0]  # an ATen call's ends in its overload
        if name not in _ALLOCATIONS | _VIEWS | _QUERIES or any(map(torch.is_tensor, _pytree.tree_leaves(args[1:]))):
            raise _NoTape
        result = function(*args, **(kwargs or {}))
        if name in _ALLOCATIONS:
            layout = ", ".join(map(self.argument, ((*result.shape,), result.stride(), result.dtype)))
            self.lines.append(f"{self.note_buffer(result)} = empty({layout})")
            return result
        for each in filter(torch.is_tensor, _pytree.tree_leaves(result)):
            if each.untyped_storage()._cdata != args[0].untyped_storage()._cdata:
                raise _NoTape
        return result

    def note_buffer(self, tensor: torch.Tensor) -> str:
        if tensor.device != self.device or not tensor.numel() or tensor.requires_grad:
            raise _NoTape
        name = f"buffer_{len(self.last_lines)}"
        self.buffers[tensor.untyped_storage()._cdata] = name, tensor.data_ptr(), _layout_of(tensor)
        self.last_lines[name] = len(self.lines)
        return name

    def note_launch(self, direct: Any, args: tuple, kwargs: dict[str, Any], grid: Any) -> Any:
        with torch._C.DisableTorchFunction():
            key, bound = direct.bind(args, kwargs)
            compiled = direct.known.get(key)
            if compiled is None or direct.kernel.pre_run_hooks or direct.get_stream(key[0]) != self.stream:
                raise _NoTape
            grid = (*(grid(bound) if callable(grid) else grid), 1, 1)[:3]
            launch, given = _innermost(compiled, *grid, *bound.values())
            self.lines.append(f"{self.constant(launch)}({', '.join(map(self.argument, given))})")
        return compiled

    def argument(self, value: Any) -> str:
        if isinstance(value, tuple):
            return f"({''.join(f'{each}, ' for each in map(self.argument, value))})"
        if not isinstance(value, torch.Tensor):
            if torch.is_tensor(getattr(value, "base", None)):  # a descriptor, which hides its address
                raise _NoTape
            return "stream" if value is _STREAM else self.constant(value)
        if (buffer := self.buffers.get(value.untyped_storage()._cdata)) is None:
            self.constants.append(value)  # a weight, whose memory must stay
            return str(value.data_ptr())
        self.last_lines[buffer[0]] = len(self.lines)
        offset = value.data_ptr() - buffer[1]
        return f"{buffer[0]}.data_ptr()" + f" + {offset}" * bool(offset)

    def constant(self, value: Any) -> str:
        if type(value) in (int, bool, type(None)):
            return repr(value)
        self.constants.append(value)
        return f"constant_{len(self.constants) - 1}"

    def result(self, value: Any) -> str:
        if type(value) in (int, float, bool, type(None)):
            return self.constant(value)
        if not torch.is_tensor(value) or value.untyped_storage()._cdata not in self.buffers:
            raise _NoTape
        name, address, layout = self.buffers[value.untyped_storage()._cdata]
        if value.dtype != layout[0] or not value.numel():
            raise _NoTape
        self.last_lines[name] = len(self.lines)
        if (value.data_ptr(), _layout_of(value)) == (address, layout):
            return name
        offset = (value.data_ptr() - address) // value.itemsize
        return f"{name}.as_strided({(*value.shape,)}, {value.stride()}, {name}.storage_offset() + {offset})"

    def meaning(self) -> tuple:
        """Other constants are compiled into a kernel, whose handle is in the lines."""
        return self.lines, [repr(each) for each in self.constants if isinstance(each, float)]

    def function(self) -> Callable:
        lines = [*self.lines]
        for name, at in self.last_lines.items():
            lines[at] += f"; del {name}" * (name not in self.parameters)
        scope = {f"constant_{at}": each for at, each in enumerate(self.constants)}
        scope |= {"empty": _allocator(self.device), "get_stream": self.driver.get_current_stream}
        head = f"def tape({', '.join([*self.parameters, 'before_writing=None'])}):"
        exec("\n    ".join([head, f"stream = get_stream({self.device.index})", *lines]), scope)
        return scope.pop("tape")  # with no cycle, the weights go when the tape does


def _layout_of(tensor: torch.Tensor) -> tuple:
    return tensor.dtype, tensor.shape, tensor.stride()


def _innermost(compiled: Any, x: int, y: int, z: int, *args: Any) -> tuple[Callable, tuple]:
    """The function that launches it, and its arguments. Releases of Triton differ in those of the one in C."""
    launcher = compiled.run
    given = (x, y, z, _STREAM, compiled.function, compiled.packed_metadata, *_UNHEARD, *args)
    fields = getattr(launcher, "__dict__", {})
    if "launch" not in fields or any(fields[name] for name in fields if name.endswith("scratch_size")):
        return launcher, given
    noted: list[tuple] = []
    stand_in = copy.copy(launcher)
    stand_in.launch = lambda *args: noted.append(args)
    stand_in(*given)
    return launcher.launch, noted[0]


class Tapes:
    """For the functions of one file, whose kernels it also launches directly."""

    def __init__(self, scope: dict[str, Any]) -> None:
        launch_directly(scope)
        runs: list = [getattr(kernel.run, "__self__", None) for kernel in _kernels_in(scope)]
        self.compiled = [run.known for run in runs if hasattr(run, "known")]
        self.kernel: Any = None  # any that has run
        self.kept: tuple[Any, dict] = (None, {})
        self.settings = triton.knobs.runtime

    def find(self, key: Hashable, values: Any, inputs: Sequence, owner: Any) -> Callable | None:
        """What does the work of `owner.compute(values, key, *inputs)`, once that has run as usual."""
        held, tapes = self.kept
        if held is not values:
            _, tapes = self.kept = values, {}
        if key not in tapes:
            if len(tapes) < _MOST_TAPES:
                tapes[key] = None
            return None
        if (tape := tapes[key]) is False or self.is_watched():
            return None
        if tape is None:
            tape = tapes[key] = _taped(functools.partial(owner.compute, values, key), inputs, owner) or False
        return tape

    def is_watched(self) -> bool:
        """By a dispatch mode, a profiler, or something that wraps launchers. Those must see the function itself."""
        if self.kernel is None:
            for kernel in [each for known in self.compiled for each in [*known.values()]]:
                if launcher := vars(kernel).get("_run"):
                    self.launcher, self.kernel = launcher, kernel
                    break
        if self.kernel is None or self.kernel.run is not self.launcher or torch._C._len_torch_dispatch_stack():
            return True
        on_enter = self.settings.launch_enter_hook
        return bool(getattr(on_enter, "calls", on_enter))


def _taped(function: Callable, inputs: Sequence, owner: Any) -> Callable | None:
    try:
        first, second = (_Tape(function, inputs, owner.device, owner.pauses) for _ in range(2))
    except Exception:  # whatever it is, the function itself will show it
        return None
    return first.function() if first.meaning() == second.meaning() else None  # or it counts its calls
