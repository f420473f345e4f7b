"""What a recipe is told, and the choices that it offers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch

from kopt.records import Precision

DeviceTurn = Callable[[], AbstractContextManager[Any]]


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
