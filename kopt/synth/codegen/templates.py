"""Turns a template into a launcher, and spells the addresses and knobs that templates need."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import torch
from torch import fx

from kopt.synth.codegen import addresses, knobs
from kopt.synth.codegen.host import shared_by
from kopt.synth.graph.ir import value
from kopt.synth.graph.launcher import Launcher

Knobs = dict[str, int]


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(sorted(Path(__file__).parents[1].glob("kernels/*/")))
    return jinja2.Environment(loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def render(template: str, **fields: Any) -> str:
    return _templates().get_template(f"{template}.py.j2").render(**fields) + "\n"


def launcher(name: str, *, shared: Sequence[str] = (), **fields: Any) -> Launcher:
    """The function `name`, from the template of the same name."""
    source = render(name, **fields)
    helpers = shared_by("\n\n".join([*shared, source]))
    return Launcher(name, source, (*helpers, *shared), 1)


def knob_tables(kernel: str, settings: Sequence[Knobs], choices: Mapping[str, Sequence[int]]) -> str:
    return knobs.Knobs(settings, choices).tables(kernel)


def load(pointer: str, offsets: Iterable[str], masks: Mapping[str, str], operand: fx.Node) -> str:
    """Reads an operand, under the masks of only those indices that its address uses."""
    address = " + ".join(filter(None, offsets))
    used = dict.fromkeys(mask for index, mask in masks.items() if re.search(rf"\b{index}\b", address))
    return addresses.load(pointer, [address], " & ".join(used), value(operand).dtype)


def pointers_for(operands: Iterable[fx.Node]) -> dict[fx.Node, str]:
    return dict(zip(dict.fromkeys(operands), (f"operand_{number}" for number in itertools.count()), strict=False))


def widening(nodes: Iterable[fx.Node], *counts: int) -> str:
    """What to append to an index so that it can address these tensors, and arrays of `counts` elements."""
    return ".to(tl.int64)" if addresses.index_type(value(list(nodes)), *counts) == torch.int64 else ""
