"""Gives a seed a `ModelNew` that calls `compute` directly, for kernels.py, which needs only torch and Triton."""

from __future__ import annotations

import ast
from typing import Any

from kopt.export.entry import variants_of, without_class
from kopt.records.signature import size_at
from kopt.source.splice import Section
from kopt.source.tidy import pruned

_CLASS = '''\
def weight_at(owner, path):
    for step in path.split("."):
        is_list = isinstance(owner, (list, tuple))
        owner = owner[int(step)] if is_list else owner[step] if isinstance(owner, dict) else getattr(owner, step)
    return owner


class ModelNew(Model):
    """It checks only the shapes and the mode, and does all its work anew in each call. best_operator.py is faster."""

    def forward(self, *args, **kwargs):
{body}
        return super().forward(*args, **kwargs)
'''


def with_plain_class(source: str) -> str:
    """Any other source stays as it is, and so does a seed that needs more of the runtime than this replaces."""
    section = Section(without_class(source))
    values = {name: getattr(each.node, "value", None) for each in section.statements for name in each.binds}
    calls = [_call_of(values.get(name), values) for name in variants_of(section, "ModelNew")]
    if not calls or not all(calls):
        return source
    body = "\n".join(f"        {line}" for lines in calls for line in lines)
    replaced = {"ModelNew", *variants_of(section, "ModelNew")}
    rest = Section(source).without(lambda each: not replaced.isdisjoint(each.binds)).source
    return pruned(Section(f"{rest}\n\n\n{_CLASS.format(body=body)}"), ["ModelNew"]).source


def _call_of(node: Any, values: dict[str, Any]) -> list[str]:
    """The statements that call a computation if it covers the call."""
    if not (isinstance(node, ast.Call) and ast.unparse(node.func) == "Computation"):
        return []
    given: dict[Any, Any] = {each.arg: each.value for each in node.keywords}
    text = {name: ast.unparse(value) for name, value in given.items()}
    table = values.get(text.get("weights", ""))
    if (
        "carried" in given
        or not isinstance(given.get("inputs"), ast.Dict)
        or (table and "globals()" in ast.unparse(table))
    ):
        return []
    layouts = zip(given["inputs"].keys, given["inputs"].values, strict=True)
    shapes = {key.value: ast.literal_eval(each.elts[1]) for key, each in layouts if isinstance(each, ast.Tuple)}
    bounds = {each.arg: ast.literal_eval(each.value) for each in getattr(given.get("ranges"), "keywords", ())}
    lines = [f"{name} = {_size_from(shapes, name) or low}" for name, (low, _) in bounds.items()]
    tensors = [path for path, shape in shapes.items() if isinstance(shape, tuple)]
    conditions = [f"{path}.shape == {_tuple_of(shapes[path])}" for path in tensors]
    conditions += [f"{low} <= {name} <= {high}" for name, (low, high) in bounds.items()]
    conditions += [ast.unparse(given["requires"].body)] if "requires" in given else []
    if len(modes := ast.literal_eval(text.get("modes", "{}"))) == 1:
        conditions.append("self.training" if "train" in modes else "not self.training")
    compute, *prepare = map(ast.unparse, node.args)
    distinct = [path for path in tensors if path not in ast.literal_eval(text.get("same", "{}"))]
    passed = ", ".join(["device", "weights", f"{prepare[0]}(device, weights)" if prepare else "{}", *distinct, *bounds])
    weights = f"{{path: weight_at(self, path) for path in {text['weights']}}}" if table else "{}"
    return [
        *lines,
        f"if {' and '.join(conditions) or True}:",
        f"    device = torch.empty(0, device={text['device']}).device",
        f"    weights = {weights}",
        f"    outputs = {compute}({passed})",
        f"    return {text['result']}(outputs, args, kwargs)" if "result" in text else "    return outputs[0]",
    ]


def _tuple_of(sizes: tuple) -> str:
    return f"({', '.join(map(str, sizes))}{',' * (len(sizes) == 1)})"


def _size_from(shapes: dict[str, Any], name: str) -> str | None:
    """An expression that reads a range's size off an argument that is a multiple of it, plus a number."""
    for path, shape in shapes.items():
        places = [(f"{path}.shape[{axis}]", size) for axis, size in enumerate(shape)]
        for read, size in places if isinstance(shape, tuple) else [(path, shape)]:
            try:
                start, first, second = (size_at(size, {name: each}) for each in range(3))
            except ValueError:  # it has other names too
                continue
            if (step := first - start) > 0 and second - first == step:
                return read if (start, step) == (0, 1) else f"({read} - {start}) // {step}"
    return None
