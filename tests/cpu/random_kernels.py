"""Writes random kernels, and runs their text on NumPy as an oracle that shares nothing with Triton.

A kernel has one buffer, so its loads and stores overlap. Its data are integers, held as int32 or as floats small
enough to stay exact, so that any difference is a fault.
"""

import random
from types import SimpleNamespace

import numpy as np

SIZE = 1 << 14
HEADER = """
import triton
import triton.language as tl

@triton.jit
def div(a, b):
    return a // b

@triton.jit
def rem(a, b):
    return a % b

@triton.jit
def cast(x, dtype: tl.constexpr):
    return x.to(dtype)

@triton.jit
"""


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rows, self.columns = self.random.choice([(1, 128), (4, 32), (16, 16), (32, 32), (32, 1), (2, 256), (8, 4)])
        self.shape = f"({self.rows}, {self.columns})"
        self.lines = []
        self.depth = 1
        self.values = []
        self.count = 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def emit(self, line):
        self.lines.append("    " * self.depth + line)

    def define(self, expression):
        self.count += 1
        self.emit(f"v{self.count} = {expression}")
        return f"v{self.count}"

    def scalar(self):
        return self.pick("p", "q", "n", "1", "2", "7", "16", "-3")

    def index(self, depth=2):
        if depth == 0:
            return self.pick("i", "j", "j", f"(i * {self.columns} + j)", "(j + p)")
        a, b, scalar = self.index(depth - 1), self.index(depth - 1), self.scalar()
        return self.pick(
            a,
            f"({a} + {b})",
            f"({a} - {b})",
            f"({a} * {scalar})",
            f"({scalar} - {a})",
            f"div({a}, {self.pick('n', '8', '24', '3')})",
            f"rem({a}, {self.pick('n', '8', '24', '3')})",
            f"({a} {self.pick('& 15', '>> 3', '<< 1', '^ 5')})",
            f"tl.{self.pick('minimum', 'maximum')}({a}, {self.pick(b, scalar)})",
            f"tl.where({self.mask(depth - 1)}, {a}, {b})",
            f"cast(cast({a}, tl.int64) + {scalar}, tl.int32)",
        )

    def mask(self, depth=1):
        relation = self.pick("<", "<", "<=", ">", ">=", "==", "!=")
        left = self.index(depth)
        simple = self.pick(
            f"({left} {relation} {self.pick(self.scalar(), self.index(0))})",
            f"({left} < 9999)",
            f"(cast({left}, tl.int64) {relation} {self.index(0)})",
            f"({left} * 100000007 {relation} q)",  # wraps within the block
            f"(cast({left}, tl.uint32) {relation} 20)",
        )
        return self.pick(simple, simple, f"({simple} {self.pick('&', '|', '^')} {self.mask(0)})") if depth else simple

    def layout(self):
        """Offsets that are all different, as a store's must be."""
        start = self.pick("0", "0", "1", "n", "2000")
        rows, columns = self.rows, self.columns
        strides = self.pick((columns, 1), (columns, 1), (columns + 3, 1), (1, rows), (2 * columns, 2), (columns, -1))
        return f"({SIZE // 2} + {start} + i * {strides[0]} + j * {strides[1]})"

    def load(self):
        gathered = f"({SIZE // 2} + ({self.values[-1]} & 63))" if self.values else self.layout()
        offsets = self.define(self.pick(self.layout(), self.layout(), gathered, f"{SIZE // 2} + {self.index()} + zero"))
        mask = self.pick("", "", f" & {self.mask()}")
        other = self.pick("5", *self.values[-1:])
        return f"tl.load(memory + {offsets}, ({offsets} >= 0) & ({offsets} < {SIZE}){mask}, other={other})"

    def expression(self):
        if self.random.random() < 0.25:
            return self.load()
        a, b = self.pick(*self.values), self.pick(*self.values)
        axis = self.pick(0, 1)
        narrow = self.pick("tl.float32", "tl.float16", "tl.float64", "tl.int8", "tl.int64")
        choices = [
            f"{a} {self.pick('+', '-', '*', '^')} {b}",
            f"{a} + {self.index(1)}",
            f"tl.where({self.pick(self.mask(), f'{a} > {b}')}, {a}, {b})",
            f"div({a} >> 1, ({b} & 7) + 1)",
            f"{a} + tl.{self.pick('sum', 'max', 'min')}({b}, {axis}, keep_dims=True)",
            f"tl.cumsum({a}, {axis}, reverse={self.pick(True, False)})",
            f"cast(cast({a} & 7, {narrow}) * cast({b} & 7, {narrow}), tl.int32)",
            f"tl.reshape(tl.trans({a}), {self.shape})",
        ]
        if self.rows == self.columns:
            factor = self.pick(f"cast({b} & 7, tl.float32)", f"tl.trans(cast({b} & 7, tl.float32))")
            choices += [f"{a} - tl.trans({b})", f"cast(tl.dot(cast({a} & 7, tl.float32), {factor}), tl.int32)"]
        return self.pick(*choices)

    def store(self):
        mask = self.pick("None", f"{self.mask()} & (zero == 0)", f"{self.pick(*self.values)} > 0")
        self.emit(f"tl.store(memory + {self.layout()}, {self.pick(*self.values[-3:])}, {mask})")

    def nested(self):
        """A loop or a branch that replaces two values, and moves a block of pointers."""
        # Distinct values: Triton's front end does not carry a name that seems to be assigned what it already holds.
        carried = [self.define(f"{self.pick(*self.values)} + {extra}") for extra in (1, 2)]
        pointers = self.define(f"memory + {self.layout()}")
        outside = [*self.values, *carried]
        self.emit(self.pick("for k in range(n % 4):", "for k in range(3, 0, -1):", "if p > q:"))
        self.depth += 1
        self.values = [*outside, self.define(f"tl.load({pointers})")]
        self.statements(2)
        self.emit(f"{', '.join(carried)} = {self.expression()}, {self.pick(carried[0], self.expression())}")
        self.emit(f"{pointers} = {pointers} + {self.pick('1', 'p', 'j')}")
        self.depth -= 1
        self.values = [*outside, self.define(f"tl.load({pointers})")]

    def statements(self, count):
        for _ in range(count):
            choice = self.random.random()
            if choice < 0.2:
                self.store()
            elif choice < 0.35 and self.depth < 3:
                self.nested()
            else:
                self.values.append(self.define(self.expression()))

    def kernel(self):
        self.emit(f"i = tl.arange(0, {self.rows})[:, None]")
        self.emit(f"j = tl.arange(0, {self.columns})[None, :]")
        self.emit(f"zero = tl.zeros({self.shape}, tl.int32)")
        for _ in range(2):
            self.values.append(self.define(self.load()))
        self.statements(5)
        kept = self.random.sample(self.values, min(4, len(self.values)))
        self.values.append(self.define(" + ".join(f"{value} * {2 * k + 1}" for k, value in enumerate(kept))))
        self.emit(f"tl.store(memory + {self.layout()}, {self.values[-1]})")
        return "def kernel(memory, p, q, n):\n" + "\n".join(self.lines) + "\n"


def run_on_numpy(text, memory, *scalars):
    """Changes `memory` as the kernel should. A pointer is an index into it."""

    def load(offsets, mask=True, other=0):
        return np.where(mask, memory[np.where(mask, offsets, 0)], np.int32(other))

    def store(offsets, values, mask=None):
        offsets, values, mask = np.broadcast_arrays(offsets, values, True if mask is None else mask)
        memory[offsets[mask]] = values[mask]

    def cumsum(x, axis, reverse):
        flip = (lambda y: np.flip(y, axis)) if reverse else (lambda y: y)
        return flip(np.cumsum(flip(x), axis, dtype=x.dtype))

    def reduction(function):
        return lambda x, axis, keep_dims: function(x, axis, keepdims=keep_dims).astype(x.dtype)

    language = SimpleNamespace(
        **{name: getattr(np, name) for name in ("where", "minimum", "maximum", "reshape", "dot", "zeros")},
        **{name: getattr(np, name) for name in ("int8", "int32", "int64", "uint32", "float16", "float32", "float64")},
        **{name: reduction(getattr(np, name)) for name in ("sum", "max", "min")},
        arange=lambda start, stop: np.arange(start, stop, dtype=np.int32),
        trans=np.transpose,
        load=load,
        store=store,
        cumsum=cumsum,
    )
    names = {"tl": language, "cast": np.ndarray.astype, "rem": np.fmod, "div": lambda a, b: (a - np.fmod(a, b)) // b}
    exec(text, names)
    names["kernel"](0, *scalars)
