"""Emits values as the statements of a device function."""

from __future__ import annotations

import ast
from collections import Counter as Tally
from collections.abc import Callable, Collection, Iterable, Mapping

from torch import fx

from kopt.synth.codegen.addresses import load
from kopt.synth.codegen.opcodes import Op, Type, literal
from kopt.synth.codegen.sizes import emit_size
from kopt.synth.elements.indices import Digit, Index
from kopt.synth.elements.values import TRUE, Kind, Value, integer, walk
from kopt.synth.graph.ir import value

_LONGEST_INLINE = 60  # characters


class Code:
    """For a function that computes `results`. `pointer` names a tensor, as `Use.operand` does.

    Each variable in `masked` has a mask, such as `has_row`, under which whatever varies with it is loaded. Values in
    `loaded` have been loaded under those names. `adapt` may wrap the text of each load and of each result of a row.
    """

    def __init__(
        self,
        pointer: Callable[[fx.Node], str],
        results: Iterable[Value],
        masked: Collection[str] = (),
        loaded: Mapping[Value, str] | None = None,
        adapt: Callable[[Value, str], str] = lambda item, text: text,
    ) -> None:
        self.pointer, self.masked, self.adapt = pointer, masked, adapt
        self.lines: list[str] = []
        self._texts: dict[Value, str] = {}
        self._loaded = dict(loaded or {})
        results = list(results)
        self._readers = Tally([*results, *(part for each in walk(results) for part in each.parts)])
        self._names: Tally[str] = Tally()

    def text(self, item: Value) -> str:
        """An expression. The statements that it needs are added to `lines`."""
        return _tidy(self._operand(item))

    def index(self, index: Index) -> str:
        parts = [
            self._digit(digit) + (f" * {emit_size(step)}" if step != 1 else "") for digit, step in reversed(index.steps)
        ]
        return " + ".join([*parts, emit_size(index.start)] if index.start != 0 or not parts else parts)

    def mask(self, item: Value, condition: Value = TRUE) -> str:
        """Where the variables of `item` are in range, and the condition holds. Empty if that is everywhere."""
        own = [f"has_{name}" for name in self.masked if name in item.variables | condition.variables]
        return " & ".join(own + ([] if condition is TRUE else [self._operand(condition)]))

    def loaded(self, item: Value) -> str:
        """The name of a load's tile, in the type in which it is stored."""
        if item not in self._loaded:
            self._loaded[item] = self._load(item)
        return self._loaded[item]

    def _load(self, item: Value) -> str:
        assert item.index is not None
        pointer, mask = self.pointer(item.detail), self.mask(item, item.args[0])
        offset = self.index(item.index)
        if not item.args[0].variables <= integer(item.index).variables:
            offset += f" + 0 * {self._operand(item.args[0])}.to(tl.int32)"  # a mask may not be larger than its pointers
        return self._assign(f"{pointer}_at", load(pointer, [offset], mask, None))

    def _operand(self, item: Value) -> str:
        if item not in self._texts:
            text = self._expression(item)
            is_simple = item.is_constant or text.isidentifier()
            if not is_simple and (self._readers[item] > 1 or len(text) > _LONGEST_INLINE):
                text = self._assign(item.op.name.lower(), text)
            self._texts[item] = text if text.isidentifier() else f"({text})"
        return self._texts[item]

    def _expression(self, item: Value) -> str:
        if item.is_constant:
            return literal(item.detail)
        if item.op is Kind.GIVEN:
            return item.detail[0]
        if item.op is Kind.LOAD:
            return _widened(self.adapt(item, self.loaded(item)), item)
        if item.index is not None:
            return self.index(item.index)
        if item.op is Op.DIV and item.args[0].detail == 1 and item.args[1].op is Op.SQRT:
            return f"tl.rsqrt({self._operand(item.args[1].args[0])})"
        args = [self._operand(each) for each in item.args]
        if item.op is Kind.CHECKED:
            index = self._assign("chosen", f"{args[0]}.to(tl.int64)")
            mask, valid = self.mask(item, item.args[1]), f"({index} >= 0) & ({index} < {emit_size(item.detail)})"
            self.lines.append(f'tl.device_assert({valid}, "index out of range"{mask and f", mask={mask}"})')
            return index
        if item.op is Kind.SUM:
            wide = f"tl.cast({args[0]}, tl.int64)" if item.type is Type.INT else args[0]
            return f"tl.sum(tl.where(has_{item.detail.variable}, {wide}, 0), {item.detail.axis}, keep_dims=True)"
        if item.op is Op.CONVERT:
            return f"tl.cast({args[0]}, {item.type.value})"
        text = (item.detail if isinstance(item.op, Kind) else item.op.value).format(*args)
        return self.adapt(item, text) if item.op is Kind.ROW else text

    def _digit(self, digit: Digit) -> str:
        source = digit.counter.source
        if not isinstance(source, str):
            source = f"({self.index(source)})" if isinstance(source, Index) else self._operand(source)
        quotient = source if digit.unit == 1 else f"{source} // {emit_size(digit.unit)}"
        return quotient if digit.is_leading else f"{quotient} % {emit_size(digit.size)}"

    def _assign(self, stem: str, text: str) -> str:
        self._names[stem] += 1
        name = f"{stem}_{self._names[stem]}"
        self.lines.append(f"{name} = {_tidy(text)}")
        return name


def _widened(name: str, item: Value) -> str:
    """A load's tile in the type that opcodes take."""
    dtype = value(item.detail).dtype
    return name if item.type is Type.BOOL or dtype.itemsize >= 4 else f"{name}.to({item.type.value})"


def _tidy(text: str) -> str:
    """With no more brackets than are needed."""
    return ast.unparse(ast.parse(text)).replace("'", '"')
