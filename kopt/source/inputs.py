"""Parses `--inputs`, such as `f32[512,512],i64[512],1e-5,causal=True`."""

from __future__ import annotations

import ast
from typing import Any

from kopt.errors import InputError
from kopt.parsing import parse_expression
from kopt.records import TensorSpec

_SHORT_NAMES = {
    "f16": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "fp32": "float32",
    "f64": "float64",
    "fp64": "float64",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "u8": "uint8",
    "bool": "bool",
}
_DTYPES = _SHORT_NAMES | {name: name for name in _SHORT_NAMES.values()}


def parse_inputs(text: str) -> tuple[list[Any], dict[str, Any]]:
    """Positional and keyword arguments, each a `TensorSpec` or a Python literal."""
    try:
        call = parse_expression(f"f({text.replace('[]', '[()]')})")
    except (SyntaxError, ValueError):
        call = None
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or not (call.args or call.keywords):
        raise InputError(f'--inputs {text!r} cannot be read; write it as in "f32[512,512],f32[512,512],0.5"')
    return [_argument(node) for node in call.args], {str(item.arg): _argument(item.value) for item in call.keywords}


def _argument(node: ast.expr) -> Any:
    text = ast.unparse(node)
    try:
        if not isinstance(node, ast.Subscript):
            return ast.literal_eval(node)
        sizes = ast.literal_eval(node.slice)
    except (ValueError, TypeError):
        raise InputError(f"--inputs: {text} is neither a tensor, such as f32[512,512], nor a plain value") from None
    name = ast.unparse(node.value).lower()
    if name not in _DTYPES:
        raise InputError(f"--inputs: {text} has an unknown type; choose from {', '.join(_SHORT_NAMES)}")
    shape = sizes if isinstance(sizes, tuple) else (sizes,)
    if not all(type(size) is int and size > 0 for size in shape):
        raise InputError(f"--inputs: the sizes of {text} must be positive whole numbers")
    return TensorSpec("", _DTYPES[name], shape)
