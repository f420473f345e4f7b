"""Compiles a graph's kernels for a GPU that is not there, and reads what they would use of it."""

import re
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime.driver import DriverConfig
from triton.runtime.jit import JITFunction

from kopt.hw.hazards import cuobjdump
from kopt.synth.graph.sizes import typical
from tests.synth.helpers import load

_IMPORTS = "import torch\nimport triton\nimport triton.language as tl"


@dataclass
class Compiled:
    kernel: object
    grid: tuple

    @property
    def name(self):
        return self.kernel.name

    @property
    def shared_bytes(self):
        return self.kernel.metadata.shared

    @property
    def tensor_memory_columns(self):
        return self.kernel.metadata.tmem_size or 0

    @cached_property
    def usage(self):
        """Such as {"REG": 128, "STACK": 0}. Spills go to the stack."""
        return {name: int(count) for name, count in re.findall(r"\b(REG|STACK):(\d+)", self._dump("-res-usage"))}

    @cached_property
    def instructions(self):
        """How often each occurs in the machine code, such as "LDG.E.128"."""
        return Counter(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", self._dump("-sass")))

    def _dump(self, option):
        return cuobjdump(self.kernel.asm["cubin"], option)


def compiled_for(arch, graph, units=132, knobs=None):
    """What each distinct launcher launches in a typical call, at its first settings or with `knobs` in their place."""
    found = {}
    run = JITFunction.run

    def compile_only(function, *args, grid, warmup, **options):
        kernel = run(function, *args, grid=grid, warmup=True, **options)
        found.setdefault(id(kernel), Compiled(kernel, grid))

    driver = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", int(arch.removeprefix("sm_")), 32),
    )
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(DriverConfig, "active", driver))
        stack.enter_context(mock.patch.object(JITFunction, "run", compile_only))
        properties = SimpleNamespace(multi_processor_count=units)
        stack.enter_context(mock.patch.object(torch.cuda, "get_device_properties", lambda device: properties))
        for launcher, node in {node.target.launcher: node for node in graph.launches()}.items():
            names = vars(load("\n\n\n".join([_IMPORTS, *launcher.shared, launcher.source])))
            for table in (table for name, table in names.items() if name.endswith("_KNOBS")):
                table.update({name: setting for name, setting in (knobs or {}).items() if name in table})
            sizes = {f"size_{name}": typical(size) for name, size in graph.sizes.free.items()}
            given = {name: sizes[name] for name in launcher.sizes}
            names[launcher.name](*torch.fx.node.map_arg(node.args, _without_memory), **given)
    return list(found.values())


def _without_memory(node):
    tensor = node.meta["val"]
    shape, strides = ([typical(size) for size in sizes] for sizes in (tensor.shape, tensor.stride()))
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")
