"""C expressions for one element of a constant or an elementwise op."""

from __future__ import annotations

from kopt.hw.cpu.errors import UnsupportedOp
from kopt.hw.cpu.ir import ELEMENT_BYTES, NARROW_FLOATS, Op, constant_integer, literal
from kopt.hw.cpu.lowering import libdevice
from kopt.hw.cpu.lowering.buffers import c_type

# {0}, {1}, {2}: the operands. {T}: the result's C type. {U}: the first operand's type, unsigned.
# The result of these needs no rounding, even in a narrow float.
_EXACT = {
    "arith.addi": "{0} + {1}",
    "arith.subi": "{0} - {1}",
    "arith.muli": "{0} * {1}",
    "arith.andi": "{0} & {1}",
    "arith.ori": "{0} | {1}",
    "arith.xori": "{0} ^ {1}",
    "arith.shli": "({U}){0} << {1}",
    "arith.shrsi": "{0} >> {1}",
    "arith.shrui": "({U}){0} >> {1}",
    "arith.maxsi": "MAX({0}, {1})",
    "arith.minsi": "MIN({0}, {1})",
    "arith.maxui": "MAX(({U}){0}, ({U}){1})",
    "arith.minui": "MIN(({U}){0}, ({U}){1})",
    "arith.extsi": "{0}",
    "arith.extui": "({U}){0}",
    "arith.trunci": "{0}",
    "arith.fptosi": "{0}",
    "arith.fptoui": "(u{bits}){0}",
    "arith.extf": "{0}",
    "arith.negf": "-{0}",
    "arith.maxnumf": "max_number_{T}({0}, {1})",
    "arith.minnumf": "min_number_{T}({0}, {1})",
    "arith.maximumf": "max_or_nan_{T}({0}, {1})",
    "arith.minimumf": "min_or_nan_{T}({0}, {1})",
    "arith.select": "{0} ? {1} : {2}",
    "math.absi": "{0} < 0 ? -{0} : {0}",
    "tt.mulhiui": "multiply_high_{U}({0}, {1})",
    "tt.int_to_ptr": "{0}",
    "tt.ptr_to_int": "{0}",
    "ub.poison": "0",
}
_ROUNDED = {
    "arith.addf": "{0} + {1}",
    "arith.subf": "{0} - {1}",
    "arith.mulf": "{0} * {1}",
    "arith.divf": "{0} / {1}",
    "arith.truncf": "{0}",
    "arith.sitofp": "{0}",
    "arith.uitofp": "({U}){0}",
    "tt.approx_divf": "{0} / {1}",
    "tt.precise_divf": "{0} / {1}",
}
_MATH_NAMES = {"math.absf": "fabs", "math.powf": "pow", "arith.remf": "fmod", "tt.precise_sqrt": "sqrt"}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_SIGNED_READS = frozenset({"arith.extsi", "arith.sitofp", "arith.maxsi", "arith.minsi"})


def expression(op: Op, operands: list[str]) -> str:
    element = op.result.type.element
    if op.name == "arith.constant":
        return _constant(op)
    source = op.operands[0].type.element if op.operands else element
    if source == "i1" and (op.name in _SIGNED_READS or (op.name == "arith.cmpi" and op.keyword[0] == "s")):
        operands = [f"(-{operand})" for operand in operands]  # as a signed number, true is -1
    kind = c_type(element)
    text = _template(op, source).format(*operands, T=kind, U=f"u{c_type(source)[1:]}", bits=kind[1:])
    if element == "i1" and op.name not in ("arith.cmpi", "arith.cmpf", "arith.andi", "arith.ori", "arith.xori"):
        return f"(i32)({text}) & 1"
    if element in NARROW_FLOATS and op.name not in _EXACT and not op.name.endswith("bitcast"):
        return f"round_{element}({text})"
    return text


def _template(op: Op, source: str) -> str:
    name, result = op.name, op.result.type
    if name in _EXACT or name in _ROUNDED:
        return _EXACT.get(name) or _ROUNDED[name]
    if name == "arith.cmpi":
        relation = _RELATIONS[op.keyword[-2:]]
        return f"({{U}}){{0}} {relation} ({{U}}){{1}}" if op.keyword[0] == "u" else f"{{0}} {relation} {{1}}"
    if name == "arith.cmpf":
        return _float_comparison(op.keyword)
    if name in ("arith.divsi", "arith.divui", "arith.remsi", "arith.remui"):
        return _division(op)
    if name == "tt.addptr":
        return f"{{0}} + (i64){{1}} * {ELEMENT_BYTES[result.pointee]}"
    if name in ("tt.bitcast", "arith.bitcast"):
        return _bitcast(source, result.element)
    if name == "tt.clampf":
        family = "or_nan" if "propagateNan = all" in op.text else "number"
        return f"min_{family}_{{T}}(max_{family}_{{T}}({{0}}, {{1}}), {{2}})"
    if name == "tt.fp_to_fp":
        towards_zero = "rounding = rtz" in op.text
        return f"truncate_{result.element}({{0}})" if towards_zero else "{0}"
    if name == "tt.extern_elementwise":
        return libdevice.external(op.attribute(r'symbol = "([^"]*)"'), c_type(source), len(op.operands))
    function = _MATH_NAMES.get(name, name.removeprefix("math."))
    if template := libdevice.function(function, c_type(source), len(op.operands)):
        return template
    raise UnsupportedOp(name)


def _constant(op: Op) -> str:
    element = op.result.type.element
    if (integer := constant_integer(op.result)) is not None:
        return "INT64_MIN" if integer == -(1 << 63) else str(integer)
    text = literal(op)
    if text.startswith("0x"):  # MLIR prints infinities, NaNs and awkward fractions as their bits
        return _bitcast(f"i{8 * ELEMENT_BYTES[element]}", element).format(f"{text}u")
    return f"round_{element}({text})" if element in NARROW_FLOATS else text


def _float_comparison(predicate: str) -> str:
    special = {
        "une": "{0} != {1}",
        "one": "({0} < {1}) | ({0} > {1})",
        "ueq": "!(({0} < {1}) | ({0} > {1}))",
        "ord": "({0} == {0}) & ({1} == {1})",
        "uno": "({0} != {0}) | ({1} != {1})",
    }
    if predicate in special:
        return special[predicate]
    if predicate[0] == "o":
        return f"{{0}} {_RELATIONS[predicate[1:]]} {{1}}"
    return f"!({{0}} {_RELATIONS[_OPPOSITES[predicate[1:]]]} {{1}})"


def _division(op: Op) -> str:
    """Masked-off lanes often divide by zero, so only a division by a positive constant is left to C."""
    signed, remainder = op.name.endswith("si"), ".rem" in op.name
    cast = "" if signed else "({U})"
    if (constant_integer(op.operands[1]) or 0) > 0:
        return f"{cast}{{0}} {'%' if remainder else '/'} {cast}{{1}}"
    width = 64 if op.result.type.element == "i64" else 32
    quotient = f"divide_{'i' if signed else 'u'}{width}({cast}{{0}}, {cast}{{1}})"
    return f"{{0}} - {quotient} * {{1}}" if remainder else quotient


def _bitcast(source: str, target: str) -> str:
    if source == target:
        return "{0}"
    bits = f"encode_{source}({{0}})" if source in NARROW_FLOATS else "{0}"
    if target in NARROW_FLOATS:
        return f"decode_{target}({bits})"
    if source in ("f32", "f64"):
        return f"bits_of_{source}({bits})"
    return f"{target}_of_bits({bits})" if target in ("f32", "f64") else bits
