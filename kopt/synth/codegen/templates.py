"""Turns a template into a launcher, and spells the addresses and knobs that templates need."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import torch
from torch import fx

from kopt.synth.codegen.activations import functions_for
from kopt.synth.codegen.pointwise import offset
from kopt.synth.graph.ir import value
from kopt.synth.graph.launcher import Launcher

Knobs = dict[str, int]

_NARROW_LIMIT = 2**31 - 2**24  # leaves room for the masked part of the last tile


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(sorted(Path(__file__).parents[1].glob("kernels/*/")))
    return jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def render(template: str, **fields: Any) -> str:
    return _templates().get_template(f"{template}.py.j2").render(**fields) + "\n"


def launcher(name: str, *, shared: Sequence[str] = (), **fields: Any) -> Launcher:
    """The function `name`, from the template of the same name."""
    source = render(name, **fields)
    return Launcher(name, source, (*shared, *functions_for(source)))


def knob_tables(kernel: str, settings: Sequence[Knobs], choices: Mapping[str, Sequence[int]]) -> str:
    """The first of `settings` is the default, and the others are worth trying first."""
    default, *presets = ({**each} for each in {json.dumps(each): each for each in settings}.values())
    prefix = kernel.upper()
    lines = [f"{prefix}_KNOBS = {json.dumps(default)}", f"{prefix}_CHOICES = {{"]
    for name in default:
        allowed = sorted({*choices.get(name, ()), *(each[name] for each in settings)})
        lines.append(f'    "{name}": {tuple(allowed)},')
    lines.append("}")
    if presets:
        lines += [f"{prefix}_PRESETS = [", *(f"    {json.dumps(each)}," for each in presets), "]"]
    return "\n".join(lines)


def flat_offset(shape: Sequence[int], strides: Sequence[int], index: str) -> str:
    """The offset of element number `index`, counted row by row; empty if it is always zero."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if merged and size > 1 and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    return offset([stride for _, stride in merged], digits(index, [size for size, _ in merged]))


def digits(index: str, sizes: Sequence[int]) -> list[str]:
    """The coordinates of element number `index` in a box of these sizes."""
    spelled = []
    for axis, size in enumerate(sizes):
        inner = math.prod(sizes[axis + 1 :])
        quotient = index if inner == 1 else f"{index} // {inner}"
        spelled.append(quotient if math.prod(sizes[:axis]) == 1 else f"{quotient} % {size}")
    return spelled


def load(pointer: str, terms: Iterable[str], masks: Mapping[str, str], operand: fx.Node) -> str:
    """Reads an operand as fp32, under the masks of only those indices that its address uses."""
    address = " + ".join(filter(None, terms))
    used = dict.fromkeys(mask for index, mask in masks.items() if re.search(rf"\b{index}\b", address))
    mask = f", mask={' & '.join(used)}, other=0.0" if used else ""
    widen = "" if value(operand).dtype == torch.float32 else ".to(tl.float32)"
    return f"tl.load({' + '.join(filter(None, [pointer, address]))}{mask}){widen}"


def pointers_for(operands: Iterable[fx.Node]) -> dict[fx.Node, str]:
    return dict(zip(dict.fromkeys(operands), (f"operand_{number}" for number in itertools.count()), strict=False))


def widening(nodes: Iterable[fx.Node], *counts: int) -> str:
    """What to append to an index so that it can address these tensors, and arrays of `counts` elements."""
    spans = [
        1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        for tensor in value(list(nodes))
    ]
    return ".to(tl.int64)" if max([*spans, *counts]) > _NARROW_LIMIT else ""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int, least: int = 1, most: int = 2**30) -> int:
    """The smallest power of two that holds `count`, kept within these bounds."""
    return min(most, max(least, 1 << max(count - 1, 0).bit_length()))
