"""Reads a kernel's input through the calls that only it needs: norms, rotations, casts and copies."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from torch import fx

from kopt.synth.codegen.grids import power_of_two
from kopt.synth.codegen.opcodes import Type
from kopt.synth.codegen.sizes import emit_size
from kopt.synth.codegen.uses import Use
from kopt.synth.elements import values
from kopt.synth.elements.code import Code
from kopt.synth.elements.indices import Count, Index, count_of
from kopt.synth.elements.reader import Reader, only_moves
from kopt.synth.elements.values import Kind, Value, loads_in, walk
from kopt.synth.graph.ir import Graph, is_view, value
from kopt.synth.graph.sizes import Size
from kopt.synth.patterns.norms import find_norms

_MOST_CALLS = 80


def serving(roots: Iterable[fx.Node], readers: Collection[fx.Node]) -> set[fx.Node]:
    """The calls, from the roots back, whose results reach nothing but these readers."""
    found: set[fx.Node] = set()
    pending = set(roots)
    while pending and len(found) < _MOST_CALLS:
        node = max(pending)
        pending.remove(node)
        if node.op == "call_function" and all(user in found or user in readers for user in node.users):
            found.add(node)
            pending.update(node.all_input_nodes)
    return found


class NormReader(Reader):
    """It also computes norms, for a tile whose last axis is the variable "column", of `columns` elements."""

    def __init__(self, graph: Graph, calls: Collection[fx.Node], columns: int, until: fx.Node) -> None:
        super().__init__(graph, lambda node: not node.meta.get("once") and (node in calls or only_moves(node)), until)
        self.norms = {
            each.result: each for each in find_norms(graph, calls).values() if graph.can_delay_all(each.calls, until)
        }
        self.columns = columns

    def _call(self, node: fx.Node, position: list[Index], condition: Value) -> Value | None:
        norm = self.norms.get(node)
        if norm is None:
            return super()._call(node, position, condition)
        width = value(node).shape[-1]
        if any("column" in values.integer(each).variables for each in position[:-1]):
            return None
        # A norm over several heads has an axis of its own.
        variable = "column" if width == self.columns else f"feature_of_{width}"

        def mean(item: Value) -> Value:
            text = f"tl.sum(tl.where(has_{variable}, {{}}, 0.0), 1, keep_dims=True)"
            return values.make(Kind.ROW, Type.FLOAT, [item], text) * (1 / width)

        row = self.element(norm.source, [*position[:-1], Index.counting(variable, width)])
        own = self.element(norm.source, position, condition)
        if norm.is_centred:
            row, own = row - mean(row), own - mean(row)
        result = own * values.evaluated(norm.scale, [mean(row * row)])
        result = result * self.element(norm.gain, position, condition) if norm.gain else result
        self.inlined.update(dict.fromkeys(norm.calls))
        return result + self.element(norm.bias, position, condition) if norm.bias else result


def size_of(graph: Graph, count: Count) -> Size:
    env = graph.sizes
    return count if type(count) is int else env.create_symintnode(count, hint=env.value_at(count, env.example))


def operations_in(readers: Iterable[Reader]) -> list[fx.Node]:
    """The calls that they took over, less those that compute nothing."""
    calls = {node for each in readers for node in each.inlined}
    return sorted(node for node in calls if not only_moves(node) and not is_view(node))


def checks_indices(results: Iterable[Value]) -> bool:
    return any(each.op is Kind.CHECKED for each in walk(results))


def plain_loads(results: Iterable[Value]) -> list[Value]:
    """The loads whose addresses and masks need no other load, and so can be issued at any time."""
    return [each for each in loads_in(results) if loads_in([each]) == [each]]


class Statements:
    """The body of one device function. It may be handed loads that others have issued, in tuples."""

    def __init__(
        self, use: Use, results: Sequence[Value], masked: Sequence[str], given: Mapping[str, Sequence[Value]] = {}
    ) -> None:
        loaded = {item: f"{name}[{at}]" for name, loads in given.items() for at, item in enumerate(loads)}
        own = sorted({name for each in results for name in each.variables if name.startswith("feature_of_")})
        self.code = Code(use.operand, results, [*masked, *own], loaded)
        for name in own:
            width = int(name.removeprefix("feature_of_"))
            self.code.lines += [
                f"{name} = tl.arange(0, {power_of_two(width)})[None, :]",
                f"has_{name} = {name} < {width}",
            ]

    def limit(self, variable: str, count: object) -> Statements:
        self.code.lines.insert(0, f"has_{variable} = {variable} < {emit_size(count_of(count))}")
        return self

    def ending(self, template: str, *items: Value) -> list[str]:
        texts = [self.code.text(each) for each in items]
        return [*self.code.lines, template.format(*texts)]

    def loading(self, loads: Sequence[Value]) -> list[str]:
        """They are returned as they are stored, so that nothing waits for them."""
        names = [self.code.loaded(each) for each in loads]
        return [*self.code.lines, f"return ({''.join(f'{each}, ' for each in names)})"]
