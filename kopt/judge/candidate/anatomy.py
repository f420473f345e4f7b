"""What the compiler made of a kernel. It needs none of the GPU's counters, which most hosts deny."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kopt.judge.candidate.launches import tensors_given
from kopt.records.sweep import Anatomy

_INSTRUCTION = re.compile(r"^[\s{]*(?:@!?%?\w+\s+)?([a-z][\w.:]*)(?:\s+([^;]*))?;")
_LABEL = re.compile(r"^(\$L__BB\w+):")
_ELEMENTS = re.compile(r"(?:\.v(\d))?\.[bfsu](\d+)$")
# By the start of the opcode. The first that fits names it.
_KINDS = {
    ("wgmma.wait",): "waits for wgmma",
    ("tcgen05.mma",): "tcgen05.mma",
    ("cp.async.bulk.tensor", "cp.reduce.async.bulk"): "TMA copies",
    ("cp.async.ca", "cp.async.cg"): "asynchronous loads",
    ("atom.", "red."): "atomics",
    ("ld.shared", "ldmatrix"): "shared loads",
    ("st.shared", "stmatrix"): "shared stores",
    ("shfl.",): "shuffles",
    ("bar.sync", "barrier."): "barriers",
    ("ex2.", "lg2.", "rcp.", "rsqrt.", "sqrt.", "tanh.", "sin.", "cos."): "special functions",
    ("div.", "rem."): "divisions",
    ("cvt.",): "conversions",
}


def anatomy_of(kernel: Any, args: Sequence[Any]) -> Anatomy:
    """`args` are its launcher's."""
    sizes = {tensor.data_ptr(): tensor.numel() * tensor.element_size() for tensor in tensors_given(args)}
    outside, inside = instructions_in(kernel.asm.get("ptx", ""))
    return Anatomy(
        programs=int(math.prod(args[:3])),
        warps=int(getattr(kernel.metadata, "num_warps", 0)),
        registers=int(getattr(kernel, "n_regs", 0) or 0),
        spills=int(getattr(kernel, "n_spills", 0) or 0),
        shared_bytes=int(getattr(kernel.metadata, "shared", 0)),
        tensor_bytes=sum(sizes.values()),
        outside_loops=outside,
        in_loops=inside,
    )


def instructions_in(ptx: str) -> tuple[dict[str, int], dict[str, int]]:
    """How many of each telling kind stand outside loops, and how many inside. A loop ends in a branch backwards."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    looped: set[int] = set()
    for line in ptx.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(opcodes)
        elif found := _INSTRUCTION.match(line):
            opcodes.append(found[1])
            if found[1].startswith("bra") and (target := (found[2] or "").strip()) in labels:
                looped.update(range(labels[target], len(opcodes)))
    counts = Counter[str](), Counter[str]()
    for place, opcode in enumerate(opcodes):
        counts[place in looped].update(filter(None, ["instructions", _kind_of(opcode)]))
    return dict(counts[0].most_common()), dict(counts[1].most_common())


def _kind_of(opcode: str) -> str:
    if opcode.startswith(("wgmma.mma", "mma.")) and (shape := re.search(r"m\d+n\d+k\d+", opcode)):
        return f"{opcode.partition('.')[0]} {shape[0]}"
    if opcode.startswith(("ld.global", "st.global")) and (elements := _ELEMENTS.search(opcode)):
        width = int(elements[1] or 1) * int(elements[2]) // 8
        return f"{width}-byte {'loads' if opcode.startswith('ld') else 'stores'}"
    return next((kind for starts, kind in _KINDS.items() if opcode.startswith(starts)), "")
