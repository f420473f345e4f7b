"""Reads a TTIR module into `ir` objects.

Triton's bindings show structure and types but few attributes, so each op is paired with its printed line.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from kopt.hw.cpu.errors import UnsupportedOp
from kopt.hw.cpu.ir import ELEMENT_BYTES, Block, Kernel, Op, Region, Type, Value

_OP_LINE = re.compile(r'(?:%[^=]*= )?"?([\w.]+)"?(.*)')


def read(module: Any) -> Kernel:
    return _Reader(module).kernel(module.get_entry_func_name())


def parse_type(text: str) -> Type:
    shape: tuple[int, ...] = ()
    if block := re.fullmatch(r"tensor<((?:\d+x)*)(.*)>", text):
        shape = tuple(int(extent) for extent in block[1].split("x")[:-1])
        text = block[2]
    if text.startswith("!tt.ptr<!tt.ptr<"):
        return Type("ptr", shape, "ptr")
    if (pointer := re.fullmatch(r"!tt\.ptr<(\w+)(?:, [^>]+)?>", text)) and pointer[1] in ELEMENT_BYTES:
        return Type("ptr", shape, pointer[1])
    if text not in ELEMENT_BYTES:
        raise UnsupportedOp(f"the type {text}")
    return Type(text, shape)


class _Reader:
    def __init__(self, module: Any) -> None:
        # Region id -> block id -> MLIR's ops, all in program order.
        self.regions: dict[int, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self.functions: dict[str, Any] = {}
        self.texts: dict[int, str] = {}
        self.values: dict[int, Value] = {}
        module.walk(self._collect)
        self._pair_with_lines(module.str_nodebug())

    def kernel(self, name: str) -> Kernel:
        return Kernel(name, self._region(self.functions[name].get_region(0)))

    def _collect(self, native: Any) -> None:
        if native.get_name() == "tt.func":
            self.functions[native.get_str_attr("sym_name")] = native
        elif native.get_name() != "builtin.module":
            block = native.get_block()
            self.regions[block.get_parent().id()][block.id()].append(native)

    def _in_printed_order(self, native: Any) -> Iterator[Any]:
        yield native
        for number in range(native.get_num_regions()):
            for ops in self.regions[native.get_region(number).id()].values():
                for nested in ops:
                    yield from self._in_printed_order(nested)

    def _pair_with_lines(self, printed: str) -> None:
        # Yields are left out on both sides, because MLIR prints only some of them.
        matches = (_OP_LINE.match(line.strip()) for line in printed.splitlines())
        lines = [match for match in matches if match and match[1] not in ("module", "scf.yield")]
        natives = [
            native
            for function in self.functions.values()
            for native in self._in_printed_order(function)
            if native.get_name() != "scf.yield"
        ]
        for native, line in zip(natives, lines, strict=True):
            if native.get_name() != line[1]:
                raise UnsupportedOp(f"{native.get_name()}, printed as {line[0]}")
            self.texts[id(native)] = line[2]

    def _define(self, native: Any, producer: Op | None = None) -> Value:
        value = self.values[native.id()] = Value(parse_type(str(native.get_type())), producer)
        return value

    def _region(self, native: Any, arguments: list[Value] | None = None) -> Region:
        """With `arguments`, they stand in for those of the entry block."""
        region: Region = []
        for ops in self.regions[native.id()].values():
            native_block = ops[0].get_block()
            parameters = [native_block.arg(number) for number in range(native_block.get_num_arguments())]
            if arguments is not None and not region:
                self.values.update(zip((parameter.id() for parameter in parameters), arguments, strict=True))
                parameters = []
            block = Block([self._define(parameter) for parameter in parameters])
            block.ops = [self._op(op) for op in ops]
            region.append(block)
        return region

    def _op(self, native: Any) -> Op:
        operands = [self.values[native.get_operand(number).id()] for number in range(native.get_num_operands())]
        op = Op(native.get_name(), operands, text=self.texts.get(id(native), ""))
        if op.name == "tt.call":
            # Each call gets its own copy of the callee, so that nothing later needs to know about functions.
            callee = self.functions[native.get_flat_symbol_ref_attr("callee")]
            op.regions = [self._region(callee.get_region(0), operands)]
            op.operands = []
        else:
            op.regions = [self._region(native.get_region(number)) for number in range(native.get_num_regions())]
        op.results = [self._define(native.get_result(number), op) for number in range(native.get_num_results())]
        return op
