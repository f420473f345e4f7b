"""Made-up kernels whose times are a noisy function of their knobs, and a study that measures them."""

import math
import random
import re
from dataclasses import dataclass

from kopt.records import Failure, KernelUse, Measurement, Reason
from kopt.records.sweep import KernelTime

KERNEL = """
@triton.jit
def {name}(x, n, {parameters}):
    {body}
    tl.static_print("{name}")


{upper}_KNOBS = {knobs}
"""
PRODUCT = {"BLOCK_M": 32, "BLOCK_N": 32, "BLOCK_K": 16, "num_warps": 4, "num_stages": 2}
POINTWISE = {"BLOCK": 128, "num_warps": 4}


def source_of(kernels, tag=""):
    """A candidate with a `_KNOBS` table for each kernel. Names that start with `mm` are products."""
    text = f"import triton\n\nTAG = {tag!r}\n"
    launches = ""
    for name in kernels:
        knobs = PRODUCT if name.startswith("mm") else POINTWISE
        parameters = ", ".join(f"{key}: tl.constexpr" for key in knobs if key.isupper())
        body = "tl.store(x, tl.dot(x, x))" if name.startswith("mm") else "tl.store(x, n)"
        text += KERNEL.format(name=name, upper=name.upper(), parameters=parameters, body=body, knobs=knobs)
        launches += f"        {name}[(1,)](x, 1, **{name.upper()}_KNOBS)\n"
    return f"{text}\n\nclass ModelNew:\n    tag = TAG\n    def forward(self, x):\n{launches}        return x\n"


def tables_in(source):
    return {name.lower(): eval(table) for name, table in re.findall(r"(\w+)_KNOBS = (\{.*\})", source)}


@dataclass
class Landscape:
    """Each kernel has its own best setting, a cliff where tiles spill, and a wall where they do not fit."""

    weights: dict  # a kernel's time at its best, in ms
    seed: int = 0
    noise: float = 0.02
    overheads: dict | None = None  # by the source's tag
    timed: bool = True

    def __post_init__(self):
        self.swept = []
        self.rng = random.Random(self.seed)
        choose = random.Random(self.seed + 1000).choice
        self.optima = {
            name: (choose((64, 128, 256)), choose((32, 64, 128)), choose((32, 64)), choose((2, 3, 4)))
            if name.startswith("mm")
            else (choose((256, 512, 2048, 8192)), choose((4, 8, 16)))
            for name in self.weights
        }

    def slowdown(self, name, knobs):
        def away(value, best):
            return abs(math.log2(value / best))

        warps = knobs["num_warps"]
        if not name.startswith("mm"):
            block, each_thread = self.optima[name]
            return 1 + 0.12 * away(knobs["BLOCK"], block) ** 1.5 + 0.1 * away(knobs["BLOCK"] / warps / 32, each_thread)
        rows, columns, depth, stages = self.optima[name]
        m, n, k = knobs["BLOCK_M"], knobs["BLOCK_N"], knobs["BLOCK_K"]
        if (m + n) * k * knobs["num_stages"] * 4 > 400_000:
            return math.inf
        each_thread = m * n / warps / 32
        shape = 0.15 * away(m, rows) ** 1.5 + 0.15 * away(n, columns) ** 1.5 + 0.15 * away(m * n, rows * columns)
        rest = 0.1 * away(k, depth) + 0.05 * abs(knobs["num_stages"] - stages) + 0.12 * away(each_thread, 64)
        return (1 + shape) * (1 + rest) * (4 if each_thread > 128 else 1)

    def times(self, source):
        return {name: self.weights[name] * self.slowdown(name, knobs) for name, knobs in tables_in(source).items()}

    def overhead(self, source):
        return (self.overheads or {}).get(re.search(r"TAG = '(.*)'", source)[1], 0.0)

    def true_ms(self, source):
        return sum(self.times(source).values()) + self.overhead(source)

    def faults(self, source):
        too_large = [name for name, time in self.times(source).items() if math.isinf(time)]
        return {name: Failure(Reason.COMPILE_ERROR, f"{name}: out of resource: shared memory") for name in too_large}

    def kernel_times(self, source):
        self.swept.append(tables_in(source))
        times = self.times(source).items() if self.timed else ()
        return (tuple(KernelTime(name, "", time * self.rng.gauss(1, self.noise)) for name, time in times),)

    def measure(self, source):
        times = self.times(source)
        if faults := self.faults(source):
            return next(iter(faults.values()))
        noisy = [KernelUse(name, time_ms=time * self.rng.gauss(1, 2 * self.noise)) for name, time in times.items()]
        latency = self.true_ms(source) * self.rng.gauss(1, self.noise)
        return Measurement(latency, kernels=tuple(noisy) if self.timed else ())
