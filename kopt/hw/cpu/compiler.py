"""The compiler, as Triton sees it: three stages, from TTIR to C to a shared library."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from pathlib import Path
from types import ModuleType
from typing import Any

from triton._C.libtriton import ir, passes
from triton.backends.compiler import BaseBackend, GPUTarget
from triton.runtime.cache import get_cache_manager

from kopt.hw.cpu import lowering, reader, toolchain

_LIBRARY = "kernel.so"


@dataclasses.dataclass(frozen=True)
class Options:
    # A launch may set these three.
    debug: bool = False  # keeps `tl.device_assert`
    enable_fp_fusion: bool = True
    num_cpu_threads: int = 0  # 0 follows `torch.get_num_threads()`

    # These tune GPUs. They are accepted and left at these values, so that they never cause another compile.
    num_warps: int = 1
    num_stages: int = 1
    num_ctas: int = 1
    warp_size: int = 1
    maxnreg: None = None
    ptx_version: None = None
    ptx_options: None = None
    enable_reflect_ftz: bool = False
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False
    sched4reg: bool = False
    clc: bool = False
    min_shared_mem: int = 0
    waves_per_eu: int = 0
    matrix_instr_nonkdim: int = 0
    kpack: int = 1
    extern_libs: None = None
    ir_override: None = None
    instrumentation_mode: str = ""
    fpsan_homomorphic_casts: bool = False

    # Triton's front end reads these.
    arch: str = "cpu"
    backend_name: str = "cpu"
    sanitize_overflow: bool = False
    supported_fp8_dtypes: tuple[str, ...] = ("fp8e4nv", "fp8e5")
    deprecated_fp8_dot_operand_dtypes: tuple[str, ...] = ()
    default_dot_input_precision: str = "ieee"
    allowed_dot_input_precisions: tuple[str, ...] = ("ieee", "tf32", "tf32x3", "bf16x3", "bf16x6")
    max_num_imprecise_acc_default: int = 0

    def hash(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()


class CpuBackend(BaseBackend):
    binary_ext = "so"

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return target.backend == "cpu"

    @staticmethod
    def parse_attr(description: str) -> list[Any]:
        return []  # the generated code assumes no alignment

    def hash(self) -> str:
        return toolchain.find().fingerprint

    def parse_options(self, options: dict[str, Any]) -> Options:
        return Options(
            debug=bool(options.get("debug")),
            enable_fp_fusion=options.get("enable_fp_fusion") is not False,
            num_cpu_threads=max(0, options.get("num_cpu_threads") or 0),
        )

    def pack_metadata(self, metadata: Any) -> tuple[()]:
        return ()

    def load_dialects(self, context: Any) -> None:
        """TTIR needs none beyond Triton's own."""

    def get_codegen_implementation(self, options: Options) -> dict[str, Any]:
        return {"min_dot_size": lambda left, right: (1, 1, 1)}

    def get_module_map(self) -> dict[str, ModuleType]:
        from triton.language.extra.cuda import libdevice

        return {"triton.language.extra.libdevice": libdevice}  # only its names; see lowering/libdevice.py

    def add_stages(self, stages: dict[str, Any], options: Options, language: Any = None) -> None:
        stages["ttir"] = _simplify
        stages["c"] = _write_c
        stages["so"] = functools.partial(_build, fuse=options.enable_fp_fusion)


def _simplify(module: Any, metadata: dict[str, Any]) -> Any:
    manager = ir.pass_manager(module.context)
    passes.common.add_inliner(manager)
    if hasattr(passes.ttir, "add_rewrite_tensor_pointer"):  # later releases have no block pointers in their IR
        passes.ttir.add_rewrite_tensor_pointer(manager)
    passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
    passes.common.add_canonicalizer(manager)
    passes.ttir.add_combine(manager)
    passes.ttir.add_reorder_broadcast(manager)
    passes.common.add_cse(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "simplify")
    return module


def _write_c(module: Any, metadata: dict[str, Any]) -> str:
    kernel = reader.read(module)
    lowered = lowering.lower(kernel)
    metadata.update(name=kernel.name, shared=0, parameters=lowered.parameters, assertions=lowered.assertions)
    return lowered.source


def _build(source: str, metadata: dict[str, Any], *, fuse: bool) -> bytes:
    """Kernels that differ to Triton often give the same C, so libraries are cached again, by their text."""
    tools = toolchain.find()
    cache = get_cache_manager(hashlib.sha256(f"{tools.fingerprint} {fuse} {source}".encode()).hexdigest())
    if cached := cache.get_file(_LIBRARY):
        return Path(cached).read_bytes()
    library = tools.build(source, fuse=fuse)
    cache.put(library, _LIBRARY)
    return library


def library_path(library: bytes) -> str:
    """A lasting file with these contents, which the loader can map and a profiler can later read symbols from."""
    cache = get_cache_manager(hashlib.sha256(library).hexdigest())
    return cache.get_file(_LIBRARY) or cache.put(library, _LIBRARY)
