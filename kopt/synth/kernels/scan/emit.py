"""Emits a scan as the functions that its kernel calls, and chooses the kernel's tiles."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from kopt.synth.codegen.addresses import Tile
from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.knobs import Knobs
from kopt.synth.codegen.opcodes import Formula, Op, constant
from kopt.synth.codegen.sizes import emit_size, emit_tuple
from kopt.synth.codegen.uses import Name, Use
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph
from kopt.synth.graph.sizes import Size, is_fixed, largest, typical
from kopt.synth.kernels.scan import kernels
from kopt.synth.kernels.scan.step import TIME, Access, Kind, Output, Scan, State, Value, needed_by

MOST_HELD = 16384  # elements of one state in a program
_LEAST = 'float("-inf")'
INDICES = ("outer", "channel", "inner")


@dataclass(frozen=True)
class Roles:
    """Which of a scan's axes the kernel's indices count through."""

    outer: tuple[int, ...]  # each program takes one element of these
    channel: tuple[int, ...]  # and a block of this one, if there is one
    inner: tuple[int, ...]  # and all of this one
    is_whole: bool  # whether the channels are reduced too, so that the block must hold them all

    @classmethod
    def of(cls, scan: Scan) -> Roles | None:
        reduced = sorted(scan.reduced, key=lambda axis: -typical(scan.sizes[axis]))
        sizes = [scan.sizes[axis] for axis in reduced]
        if len(reduced) > 2 or not all(map(is_fixed, sizes)) or math.prod(map(power_of_two, sizes)) > MOST_HELD:
            return None
        free = [axis for axis in range(1, len(scan.sizes)) if axis not in reduced]
        accesses = [each.access for each in scan.values] + [each.access for each in scan.outputs]

        def merit(axis: int) -> tuple[int, int, int]:
            size = typical(scan.sizes[axis])
            return min(size, 16), sum(each.strides.get(axis, 0) == 1 for each in accesses), size

        channel = reduced[1:] or sorted(free, key=merit)[-1:]
        return cls(tuple(x for x in free if x not in channel), tuple(channel), tuple(reduced[:1]), len(reduced) == 2)


def launch_scan(graph: Graph, scan: Scan, roles: Roles, use: Use, context: Context) -> list[fx.Node]:
    """A node for each of the scan's outputs."""
    functions = Functions(scan, roles, use)
    outer, channels, inner = map(functions.tile.count, INDICES)
    knobs = _tiling(scan, roles, typical(outer), typical(channels), power_of_two(inner), len(functions.inputs), context)
    return launch_body(graph, kernels.scan_steps, functions, knobs)


def launch_body(graph: Graph, body: Any, functions: Functions, knobs: Knobs) -> list[fx.Node]:
    scan, roles, use = functions.scan, functions.roles, functions.use
    outer, channels, inner = map(functions.tile.count, INDICES)
    outputs = {f"out_{at}": use.output(each.layout, f"out_{at}") for at, each in enumerate(scan.outputs)}
    kernel = use.kernel(
        body,
        knobs,
        steps=scan.sizes[TIME],
        channels=channels,
        **functions.all(),
        INNER=power_of_two(inner),
        INDEX=use.index_type(),
    )
    block = power_of_two(largest(channels)) if roles.is_whole else 0
    use.call(
        kernels.launch_scan,
        kernel=kernel,
        knobs=kernel.knobs,
        outputs=outputs,
        outer=outer,
        channels=channels,
        block=block,
    )
    launch = use.launch(graph)
    return [launch] if len(outputs) == 1 else [graph.item(launch, at) for at in range(len(outputs))]


def _tiling(scan: Scan, roles: Roles, outer: int, channels: int, inner: int, inputs: int, context: Context) -> Knobs:
    if not context.target.is_gpu:
        block = {} if roles.is_whole else {"BLOCK": power_of_two(channels, 1, max(16, min(256, 4096 // inner)))}
        return Knobs([{"CHUNK": 1, "LANES": 1, **block}], dict.fromkeys(block, (16, 32, 64)))
    # A step is one long chain of dependent instructions, so small shares and many threads are quickest, until the
    # device is full. Larger shares then save shuffles.
    share = min(inner, power_of_two(outer * channels * inner // (384 * context.units), 4, 16))
    settings = []
    ways = [(share, 8 if share == 16 else 4), (share, 4 if share == 16 else 8), (min(inner, 2 * share), 2)]
    accesses = [each.access for each in scan.values] + [each.access for each in scan.outputs]
    if share == 4 and any({TIME, *roles.channel, *roles.inner} <= each.strides.keys() for each in accesses):
        ways.insert(0, ways.pop())  # each step moves a whole state, as in training, and wider accesses gain more
    for own_share, most_warps in ways:
        lanes = min(
            inner // own_share, 32 if inner <= 32 * 32 and (inner <= 128 or outer * channels >= context.units) else 512
        )
        threads = power_of_two(channels) * lanes
        held = max(inner // lanes, threads // 512 * inner // lanes if roles.is_whole else 0)
        warps = (
            power_of_two(threads // 32, 1, 16)
            if roles.is_whole
            else power_of_two(threads // 32, lanes // 32 or 1, max(most_warps, lanes // 32))
        )
        chunk = power_of_two((256 if held == 16 else 128) // (held * max(inputs, 2)), 2, 16 if lanes <= 32 else 4)
        settings.append({"CHUNK": min(chunk, power_of_two(scan.sizes[TIME])), "LANES": lanes, "num_warps": warps})
    lanes = settings[0]["LANES"]
    choices = {"CHUNK": (4, 8, 16), "LANES": (max(lanes // 2, 1), min(2 * lanes, inner)), "num_warps": (1, 2, 4, 8)}
    return Knobs(settings, choices)


class Functions:
    """Shares the values out among the kernel's phases.

    What needs no state, and is no larger than its arguments, is computed for a chunk of steps at a time, once an
    element: before the steps, or after them. The rest is computed in each step, by each thread that needs it.
    """

    def __init__(self, scan: Scan, roles: Roles, use: Use) -> None:
        self.scan, self.roles, self.use = scan, roles, use
        self.tile = Tile(scan.sizes, {"time": [TIME], **{name: getattr(roles, name) for name in INDICES}})
        self.streamed = [each for each in scan.outputs if TIME in each.access.strides]
        self.final = [each for each in scan.outputs if TIME not in each.access.strides]
        self.states = list(scan.states)
        zero = Value(Kind.APPLY, frozenset(), formula=constant(0.0))
        for kept in dict.fromkeys(each.value for each in self.final):
            if all(each.after is not kept for each in self.states):
                self.states.append(State(Value(Kind.STATE, kept.axes, name="kept"), zero, kept))

        everything = scan.values
        dependent: set[Value] = set()
        expanded: set[Value] = set()
        for each in everything:
            if each.kind is Kind.STATE or not dependent.isdisjoint(each.args):
                dependent.add(each)
            is_whole = bool(roles.inner) and self._spans(each) == {*roles.channel, *roles.inner}
            is_outer_product = is_whole and bool(each.args) and all(x.axes != each.axes for x in each.args)
            if TIME in each.axes and (is_outer_product or each.reduced or not expanded.isdisjoint(each.args)):
                expanded.add(each)
        roots = [*(each.after for each in self.states), *(each for each in everything if each.reduced)]
        roots += [each for each in everything if each.kind is Kind.STATE]
        self.stepwise = [each for each in needed_by(roots) if each in dependent or each in expanded]
        read = [*(x for each in self.stepwise for x in each.args), *(each.after for each in self.states)]
        read = [each for each in dict.fromkeys(read) if each not in self.stepwise]
        self.inputs = [each for each in read if TIME in each.axes]
        self.constants = [each for each in read if TIME not in each.axes]
        after = needed_by([each.value for each in self.streamed], self.stepwise)
        handed = [*(x for each in after for x in each.args), *(each.value for each in self.streamed)]
        self.results = [each for each in dict.fromkeys(handed) if each in self.stepwise]
        # What no step reads stays in its lanes until the chunk is over, so that all steps share one layout.
        in_steps = {*(x for each in self.stepwise for x in each.args), *(each.after for each in self.states)}
        single = (set(roles.inner), set(roles.channel))
        self.unfinished = [x for x in self.results if x.reduced and x.reduced in single and x not in in_steps]
        self.loads = [each for each in dict.fromkeys([*needed_by(self.inputs), *after]) if each.kind is Kind.LOAD]

        counts: Counter[str] = Counter()
        self.names: dict[Value, str] = {}
        for each in dict.fromkeys([*everything, zero, *(each.before for each in self.states)]):
            stem = each.name if each.name.isidentifier() and not each.name.startswith("size_") else "x"
            counts[stem] += 1
            self.names[each] = f"{stem}_{counts[stem]}"
            if each.tensor is not None:
                use.operand(each.tensor, f"{stem}_pointer")

    def all(self) -> dict[str, Name | None]:
        use, before = self.use, [each.before for each in self.states]
        initial = [each.initial for each in self.states]
        start = self._lines([*initial, *self.constants], ())
        start.append(
            f"return {emit_tuple(map(self._first_tile, self.states))}, {self._tuple(self.constants, self._as_tile)}"
        )
        fetch = [f"{self.names[each]} = {self._load(each)}" for each in self.loads]
        loaded = [f"{self.names[each]} = loaded[{at}].to(tl.float32)" for at, each in enumerate(self.loads)]
        prepare = [*self._lines(self.inputs, self.loads), f"return {self._tuple(self.inputs)}"]

        renewed = [each.after for each in self.states]
        advance = self._unpacking({"states": before, "inputs": self.inputs, "constants": self.constants})
        advance += self._lines([*renewed, *self.results], [*before, *self.inputs, *self.constants])
        whole = self._tuple(renewed, self._as_state)
        advance.append(f"return {whole}, {self._tuple(self.results)}")

        write = [f"{self.names[x]} = {self._gathered(x, f'results[{at}]')}" for at, x in enumerate(self.results)]
        write += self._lines([each.value for each in self.streamed], [*self.results, *self.loads])
        write += [self._store(each, self.names[each.value]) for each in self.streamed]
        finish = [self._store(each, f"states[{renewed.index(each.value)}]", is_whole=True) for each in self.final]

        def function(role: str, parameters: Sequence[str], lines: list[str]) -> Name:
            text = "\n".join(lines)
            wanted = [line for line in loaded if "loaded" in parameters and line.split()[0] in text]
            masks = [line for line in self.tile.mask_lines() if line.split()[0] in text]
            return use.function(role, parameters, [*masks, *wanted, *lines])

        return {
            "start": function("start", INDICES, start),
            "fetch": function("fetch", ["time", *INDICES], [*fetch, f"return {self._tuple(self.loads)}"]),
            "prepare": function("prepare", ["loaded"], prepare),
            "advance": function("step", ["states", "inputs", "constants", "channel", "inner"], advance),
            "write": function("write", ["outputs", "results", "loaded", "time", *INDICES], write)
            if self.streamed
            else None,
            "finish": function("finish", ["outputs", "states", *INDICES], finish) if finish else None,
        }

    def _spans(self, value: Value) -> frozenset[int]:
        return value.axes & {*self.roles.channel, *self.roles.inner}

    def _unpacking(self, tuples: Mapping[str, Sequence[Value]]) -> list[str]:
        return [f"{self.names[x]} = {name}[{at}]" for name, values in tuples.items() for at, x in enumerate(values)]

    def _tuple(self, values: Sequence[Value], text: Callable[[Value], str] | None = None) -> str:
        return emit_tuple(map(text or self.names.__getitem__, values))

    def _first_tile(self, state: State) -> str:
        return self._as_tile(state.initial)

    def _as_state(self, value: Value) -> str:
        return f"tl.broadcast_to({self.names[value]}, states[0].shape)"

    def _as_tile(self, value: Value) -> str:
        return self.names[value] if self._spans(value) else f"tl.broadcast_to({self.names[value]}, (1, 1, 1, 1, 1))"

    def _gathered(self, value: Value, chunk: str) -> str:
        """A chunk of results, which has every lane even where they do not differ, with no more axes than it needs."""
        summed = value.reduced if value in self.unfinished and value.kind is Kind.SUM else frozenset()
        if not value.axes.issuperset(self.roles.inner):
            chunk = f"{'max' if summed.isdisjoint(self.roles.inner) else 'sum'}_lanes({chunk})"
        if self._lacks_channels(value):
            chunk = _over_channels(chunk, is_sum=not summed.isdisjoint(self.roles.channel))
        return f"leave_steps({chunk})"

    def _lacks_channels(self, value: Value) -> bool:
        return self.roles.is_whole and value.axes.isdisjoint(self.roles.channel)

    def _lines(self, roots: Iterable[Value], given: Iterable[Value]) -> list[str]:
        return [f"{self.names[each]} = {self._text(each)}" for each in needed_by(roots, given)]

    def _text(self, value: Value) -> str:
        if value.kind is Kind.LOAD:
            return f"{self._load(value)}.to(tl.float32)"
        if value.formula is not None:
            text = _in_base_two(value.formula).emit([self.names[each] for each in value.args])
            return text if value.args else f"tl.cast({text}, tl.float32)"
        text, is_sum = self.names[value.args[0]], value.kind is Kind.SUM
        reduced = [name for name in ("inner", "channel") if value.reduced & set(getattr(self.roles, name))]
        if ragged := [name for name in reduced if self._is_ragged(name)]:
            text = f"tl.where({self.tile.mask(ragged)}, {text}, {'0.0' if is_sum else _LEAST})"
        return self._reduced(value, text, reduced)

    def _reduced(self, value: Value, text: str, reduced: Sequence[str]) -> str:
        is_sum = value.kind is Kind.SUM
        if value in self.unfinished and "channel" in reduced:
            return text
        if value in self.unfinished:
            return f"tl.sum({text}, 2, keep_dims=True)" if is_sum else f"tl.reduce({text}, 2, max_keeping_nan, True)"
        if "inner" in reduced:
            text = f"{'sum' if is_sum else 'max'}_lanes({text})"
        if "channel" in reduced:
            text = _over_channels(text, is_sum=is_sum)
        return text

    def _is_ragged(self, index: str) -> bool:
        count = self.tile.count(index)
        return index in ("time", "channel") or (index == "inner" and count != power_of_two(count))

    def _address(self, pointer: str, access: Access, every: Iterable[str] = ()) -> tuple[str, str]:
        """With its mask. It spans `every` one of those indices, even if it does not vary along them."""
        strides: list[Size] = [access.strides.get(axis, 0) for axis in range(len(self.scan.sizes))]
        offsets = {index: f"0 * {index}" for index in every} | self.tile.offsets(strides)
        start = [emit_size(access.offset)] if access.offset != 0 else []
        return " + ".join([pointer, *start, *offsets.values()]), self.tile.mask(filter(self._is_ragged, offsets))

    def _load(self, value: Value) -> str:
        assert value.tensor is not None
        address, mask = self._address(self.use.operand(value.tensor), value.access)
        return f"tl.load({address}{mask and f', mask={mask}, other=0'})"

    def _store(self, output: Output, text: str, is_whole: bool = False) -> str:
        pointer = f"outputs[{self.scan.outputs.index(output)}]"
        is_narrow = not is_whole and self._lacks_channels(output.value)
        address, mask = self._address(pointer, output.access, ["channel"] * (not is_narrow) + ["inner"] * is_whole)
        return f"tl.store({address}, {text}, mask={mask})"


def _over_channels(text: str, *, is_sum: bool) -> str:
    return f"tl.sum({text}, 3, keep_dims=True)" if is_sum else f"tl.reduce({text}, 3, max_keeping_nan, True)"


def _in_base_two(formula: Formula) -> Formula:
    """`exp2` is one instruction, where `exp` takes four more to keep results that are all but zero."""
    args = tuple(map(_in_base_two, formula.args))
    return Op.EXP2(args[0] * math.log2(math.e)) if formula.op is Op.EXP else replace(formula, args=args)
