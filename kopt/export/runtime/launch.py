"""A cheaper launch of Triton kernels, for those that run outside a graph."""

from collections.abc import Callable
from typing import Any

import triton


def launch_directly(scope: dict[str, Any]) -> None:
    """Gives the kernels among these globals a shorter way from `kernel[grid](...)` to their compiled code."""
    for kernel in list(scope.values()):
        if isinstance(kernel, triton.JITFunction) and "run" not in vars(kernel):
            kernel.run = _direct_run(kernel)


def _direct_run(kernel: Any) -> Callable:
    """Triton's own binder still classifies the arguments, so descriptors and all launch options work as ever."""
    driver, settings = triton.runtime.driver.active, triton.knobs.runtime
    get_device, get_stream = driver.get_current_device, driver.get_current_stream
    known: dict[tuple, Any] = {}

    def run(*args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        device = get_device()
        bound, kinds, options = kernel.device_caches[device][-1](*args, **kwargs)
        key = (device, *kinds, *options.items())
        compiled, on_enter = known.get(key), settings.launch_enter_hook
        if compiled is None or warmup or getattr(on_enter, "calls", on_enter):  # a profiler is listening
            compiled = known[key] = type(kernel).run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            return compiled
        x, y, z = (*(grid(bound) if callable(grid) else grid), 1, 1)[:3]
        launch = compiled.run  # this loads the kernel, and so sets its `function`
        launch(x, y, z, get_stream(device), compiled.function, compiled.packed_metadata, *_UNHEARD, *bound.values())
        return compiled

    return run


_UNHEARD = (None, None, None)  # the launch's metadata, and the two hooks that would read it
