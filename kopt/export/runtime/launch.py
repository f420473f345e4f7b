"""A cheaper launch of Triton kernels, for those that run outside a graph."""

import threading
from collections.abc import Iterator
from typing import Any

import triton

_UNHEARD = (None, None, None)  # the launch's metadata, and the two hooks that would read it


class _Listening(threading.local):
    tape: Any = None  # takes this thread's launches, which then do not run


_listening = _Listening()


def launch_directly(scope: dict[str, Any]) -> None:
    """Gives the kernels among these globals a shorter way from `kernel[grid](...)` to their compiled code."""
    for kernel in _kernels_in(scope):
        if "run" not in vars(kernel):
            kernel.run = _DirectRun(kernel).run


def _kernels_in(scope: dict[str, Any]) -> Iterator[Any]:
    for kernel in list(scope.values()):
        while type(kernel) in (triton.runtime.Autotuner, triton.runtime.Heuristics):
            kernel = kernel.fn
        if isinstance(kernel, triton.JITFunction):
            yield kernel


class _DirectRun:
    """Triton's own binder still classifies the arguments, so descriptors and all launch options work as ever."""

    def __init__(self, kernel: Any) -> None:
        driver, self.kernel, self.settings = triton.runtime.driver.active, kernel, triton.knobs.runtime
        self.get_device, self.get_stream = driver.get_current_device, driver.get_current_stream
        self.known: dict[tuple, Any] = {}

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if _listening.tape and not warmup:
            return _listening.tape.note_launch(self, args, kwargs, grid)
        key, bound = self.bind(args, kwargs)
        compiled, on_enter = self.known.get(key), self.settings.launch_enter_hook
        for (name, _), (value, scope) in self.kernel.used_global_vals.items():
            if scope.get(name, self) != value:  # Triton refuses a global that has changed since it was compiled in
                compiled = None
        if compiled is None or warmup or self.kernel.pre_run_hooks or getattr(on_enter, "calls", on_enter):
            compiled = self.known[key] = type(self.kernel).run(self.kernel, *args, grid=grid, warmup=warmup, **kwargs)
            return compiled
        x, y, z = (*(grid(bound) if callable(grid) else grid), 1, 1)[:3]
        launch, stream = compiled.run, self.get_stream(key[0])  # this loads the kernel, and so sets its `function`
        launch(x, y, z, stream, compiled.function, compiled.packed_metadata, *_UNHEARD, *bound.values())
        return compiled

    def bind(self, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """A key of the compiled code, which begins with the device, and the arguments by name."""
        device = self.get_device()
        bound, kinds, options = self.kernel.device_caches[device][-1](*args, **kwargs)
        return (device, *kinds, repr(options)), bound  # an option may be a dict
