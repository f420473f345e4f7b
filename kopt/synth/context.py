"""What a recipe is told, and the choices that it offers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kopt.records import Precision
from kopt.records.target import CPU, Dot, Target, dot_for, target_of

DeviceTurn = Callable[[], AbstractContextManager[Any]]


@dataclass
class Context:
    """What a recipe knows of the machine and of the precision that the task allows."""

    device: torch.device
    precision: Precision = "reference"
    units: int = 1  # multiprocessors of a GPU, threads of a CPU
    target: Target = CPU  # recipes plan by this alone, so that a CPU can run what they write for a GPU
    matmul_tf32: bool = False  # whether the reference's fp32 matmuls may round to TF32
    cudnn_tf32: bool = False  # the same for its convolutions
    rnn_tf32: bool = False  # and for its recurrent layers
    channels_last: bool = False  # whether this seed runs its convolutions channels-last
    result_strides: Sequence[tuple[int, ...]] = ()  # if so, those that the results had before
    is_layout_free: bool = False  # and whether the module leaves it open, by addressing nothing through strides
    compiled: bool = False  # whether Inductor fuses the calls that recipes leave, or each runs by itself
    chosen: dict[str, str] = field(default_factory=dict)
    offered: dict[str, tuple[str, ...]] = field(default_factory=dict)
    exact_convolutions: frozenset[Hashable] = frozenset()  # those that cuDNN was seen not to round, though it may

    @classmethod
    def of(cls, device: torch.device, precision: Precision = "reference") -> Context:
        if device.type != "cuda":
            return cls(device, precision, units=torch.get_num_threads())
        properties = torch.cuda.get_device_properties(device)
        row = target_of(f"sm_{properties.major}{properties.minor}")
        target = replace(row, shared_bytes=properties.shared_memory_per_block_optin, l2_bytes=properties.L2_cache_size)
        return cls.planning_for(target, properties.multi_processor_count, device, precision)

    @classmethod
    def planning_for(
        cls, target: Target, units: int, device: torch.device, precision: Precision = "reference"
    ) -> Context:
        def may_round(library: Any) -> bool:
            # `allow_tf32` raises once a task has set `fp32_precision`, while this reads what either has set.
            return "tf32" in target.matrix_types and (precision != "reference" or library.fp32_precision == "tf32")

        return cls(
            device,
            precision,
            units,
            target,
            matmul_tf32=may_round(torch.backends.cuda.matmul),
            cudnn_tf32=may_round(torch.backends.cudnn.conv),
            rnn_tf32=may_round(torch.backends.cudnn.rnn),
        )

    def dot(self, left: torch.dtype, right: torch.dtype, *, may_round: bool = False) -> Dot:
        return dot_for(self.target, str(left), str(right), may_round=may_round)

    def choose(self, question: str, options: Sequence[str]) -> str:
        """The first option, as a rule. Each of the others is the answer in one further seed."""
        self.offered[question] = tuple(options)
        answer = self.chosen.get(question)
        return answer if answer is not None and answer in options else options[0]

    def chooses_gpu_only(self, question: str, gpu_only: str, portable: str) -> bool:
        """The CPU backend runs what is planned for a GPU too, but has no Gluon or PTX. There `portable` comes first."""
        options = (gpu_only, portable) if self.device.type == "cuda" else (portable, gpu_only)
        return self.choose(question, options) == gpu_only
