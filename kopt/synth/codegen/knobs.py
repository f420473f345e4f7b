"""The settings that a kernel offers the search, less those that cannot fit its target."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from kopt.records.target import Dot, Target

Setting = dict[str, int]

LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")  # Triton takes these, not the kernel
_SPARE_SHARED = 1024  # for barriers and alignment
_SMALLEST_BLOCK = 16


@dataclass(frozen=True)
class Footprint:
    """What one program needs."""

    shared_bytes: int
    tensor_memory_columns: int = 0

    def fits(self, target: Target) -> bool:
        has_columns = self.tensor_memory_columns <= target.tensor_memory_columns or not target.tensor_memory_columns
        return not target.is_gpu or (self.shared_bytes + _SPARE_SHARED <= target.shared_bytes and has_columns)


def dot_footprint(target: Target, dot: Dot, tile: tuple[int, int, int], stages: int, planes: int = 0) -> Footprint:
    """Of a loop that loads both operands in each step, perhaps as fp16 planes. `tile` is rows, columns and depth."""
    rows, columns, depth = tile
    # Where tensor cores read registers, those hold one of the stages.
    buffers = max(1, stages - (target.matrix_instruction == "mma"))
    # Operands that three dots share are kept for longer, or copied.
    buffers += planes == 2 and target.matrix_instruction == "tcgen05" if planes else dot.precision == "tf32x3"
    stage_bytes = (rows + columns) * depth * (2 * planes or dot.operand_bytes)
    return Footprint(buffers * stage_bytes, columns * max(1, rows // 128))


@dataclass(frozen=True)
class Knobs:
    settings: Sequence[Setting]  # the first is the default, and the others are worth trying first
    choices: Mapping[str, Sequence[int]] = field(default_factory=dict)  # further values

    @property
    def allowed(self) -> dict[str, list[int]]:
        names = self.settings[0]
        return {name: sorted({*self.choices.get(name, ()), *(each[name] for each in self.settings)}) for name in names}

    def within(self, target: Target, footprint: Callable[[Setting], Footprint]) -> Knobs:
        """Each setting shrinks until it fits, and a choice that fits beside no others goes.

        `footprint` must not fall as a knob rises.
        """
        least = {name: values[0] for name, values in self.allowed.items()}

        def fits(setting: Setting) -> bool:
            return footprint(setting).fits(target)

        settings = [fitting for each in self.settings if (fitting := _shrunk(each, least, fits))]
        if not settings:
            raise ValueError(f"no tile fits the memory of {target.arch}")
        choices = {name: [each for each in self.allowed[name] if fits({**least, name: each})] for name in least}
        return Knobs(settings, choices)

    def tables(self, kernel: str) -> str:
        """Under the names by which the search finds them."""
        default, *presets = dict.fromkeys(json.dumps(each) for each in self.settings)
        prefix = kernel.upper()
        lines = [f"{prefix}_KNOBS = {default}", f"{prefix}_CHOICES = {{"]
        lines += [*(f'    "{name}": {tuple(values)},' for name, values in self.allowed.items()), "}"]
        if presets:
            lines += [f"{prefix}_PRESETS = [", *(f"    {each}," for each in presets), "]"]
        return "\n".join(lines)


ONLY_WARPS = Knobs([{"num_warps": 4}], {"num_warps": (2, 4, 8)})


def _shrunk(setting: Setting, least: Setting, fits: Callable[[Setting], bool]) -> Setting | None:
    """With fewer stages, down to two, and then with its largest block halved."""
    while not fits(setting):
        blocks = [name for name in setting if "BLOCK" in name and setting[name] > max(least[name], _SMALLEST_BLOCK)]
        if setting.get("num_stages", 0) > 2:
            setting = {**setting, "num_stages": setting["num_stages"] - 1}
        elif blocks:
            largest = max(reversed(blocks), key=setting.__getitem__)
            setting = {**setting, largest: setting[largest] // 2}
        else:
            return None
    return setting
