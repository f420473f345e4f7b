"""Rewrites for what the compiler misses. A recipe is a file here that defines `ORDER` and `rewrite(graph, context)`.

Recipes run from the lowest `ORDER` up. Those below `LAYOUT_ORDER` rewrite ATen calls into other ATen calls; the
layout of convolutions is then chosen; the rest replace calls with launchers. Other files and folders are helpers.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch

from kopt.model import Precision
from kopt.synth.graph import Graph

LAYOUT_ORDER = 50


@dataclass
class Context:
    """What a recipe knows of the machine and of the task's terms."""

    device: torch.device
    precision: Precision = "reference"
    units: int = 1  # multiprocessors of a GPU, threads of a CPU
    capability: tuple[int, int] = (0, 0)  # (9, 0) for an H100
    shared_bytes: int = 0  # the most that one program may have
    matmul_tf32: bool = False  # whether the reference's fp32 products may round to TF32
    cudnn_tf32: bool = False  # the same for its convolutions and RNNs
    channels_last: bool = False  # whether this seed runs its convolutions channels-last
    compiled: bool = False  # whether Inductor fuses the calls that recipes leave, or each runs by itself
    chosen: dict[str, str] = field(default_factory=dict)
    offered: dict[str, tuple[str, ...]] = field(default_factory=dict)
    exact_convolutions: frozenset[Hashable] = frozenset()  # those that cuDNN was seen not to round, though it may

    @classmethod
    def of(cls, device: torch.device, precision: Precision = "reference") -> Context:
        if device.type != "cuda":
            return cls(device, precision, units=torch.get_num_threads())
        properties = torch.cuda.get_device_properties(device)
        has_tf32 = properties.major >= 8
        loosened = precision != "reference"
        return cls(
            device,
            precision,
            units=properties.multi_processor_count,
            capability=(properties.major, properties.minor),
            shared_bytes=getattr(properties, "shared_memory_per_block_optin", 48 * 1024),
            matmul_tf32=has_tf32 and (loosened or torch.backends.cuda.matmul.allow_tf32),
            cudnn_tf32=has_tf32 and (loosened or torch.backends.cudnn.allow_tf32),
        )

    def choose(self, question: str, options: Sequence[str]) -> str:
        """The first option, as a rule. Each of the others is the answer in one further seed."""
        self.offered[question] = tuple(options)
        answer = self.chosen.get(question)
        return answer if answer is not None and answer in options else options[0]


@dataclass(frozen=True)
class Recipe:
    name: str
    order: int
    rewrite: Callable[[Graph, Context], None]


def discover() -> list[Recipe]:
    recipes = []
    for found in pkgutil.iter_modules(__path__):
        if not found.ispkg and not found.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{found.name}")
            if hasattr(module, "ORDER"):
                recipes.append(Recipe(found.name, module.ORDER, module.rewrite))
    return sorted(recipes, key=lambda recipe: (recipe.order, recipe.name))
