"""Lets more of torch.compile's work run side by side. It generates the same code, and tunes it as ever.

An unrolled loop becomes a few kernels of thousands of lines. Inductor compiles each one's settings in turn, and waits
for the forward pass's before it starts on the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

_LONG_KERNEL_LINES = 400
_MOST_SETTINGS = 8


@contextmanager
def settings_side_by_side() -> Iterator[None]:
    """Those of a long kernel each go into Triton's cache from a process of their own, where Inductor finds them."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import LambdaFuture

    usual, started = AsyncCompile.triton, dict[str, list]()

    def triton(self: Any, kernel_name: str, source_code: str, *more: Any, **named: Any) -> Any:
        if source_code.count("\n") < _LONG_KERNEL_LINES or not self.use_process_pool():
            return usual(self, kernel_name, source_code, *more, **named)
        if source_code not in started:
            submit = self.process_pool().submit
            started[source_code] = [submit(_compile, kernel_name, source_code, at) for at in range(_MOST_SETTINGS)]

        def result() -> Any:
            for job in started[source_code]:
                with suppress(Exception):  # Inductor meets it again, and knows whether it matters
                    job.result()
            return usual(self, kernel_name, source_code, *more, **named).result()

        return LambdaFuture(result)

    with mock.patch.object(AsyncCompile, "triton", triton):
        yield


def _compile(name: str, source: str, setting: int) -> None:
    from torch._inductor.codecache import _load_triton_kernel_from_source
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    _set_triton_ptxas_path()
    kernel = _load_triton_kernel_from_source(name, source)
    for config in (kernel.configs or [])[setting : setting + 1]:
        kernel._precompile_config(config)


@contextmanager
def both_passes_at_once() -> Iterator[None]:
    """The backward pass is generated while the forward's kernels compile. Not for modes that run kernels meanwhile."""
    from torch._functorch import config
    from torch._inductor import compile_fx
    from torch._inductor.async_compile import AsyncCompile

    usual: Callable[..., Any] = compile_fx.compile_fx
    wait = AsyncCompile.wait

    def waiting_last(*args: Any, **kwargs: Any) -> Any:
        waits: list[tuple] = []
        with mock.patch.object(AsyncCompile, "wait", lambda *given: waits.append(given)):
            compiled = usual(*args, **kwargs)
        for given in waits:
            wait(*given)
        return compiled

    with config.patch(force_non_lazy_backward_lowering=True), mock.patch.object(compile_fx, "compile_fx", waiting_last):
        yield
