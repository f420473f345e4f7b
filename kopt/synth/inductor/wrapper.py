"""Rewrites the host code that Inductor generates, its `call` function, in terms of torch and Triton alone."""

from __future__ import annotations

import ast
import builtins
import copy
import math
import re
from collections.abc import Iterator
from typing import Any

import torch

from kopt.synth.codegen.emit import Emitter
from kopt.synth.codegen.sizes import emit_size
from kopt.synth.graph.shapes import leaves_of
from kopt.synth.graph.sizes import SYMBOLIC, Size, depends_on_data, largest
from kopt.synth.inductor.blocks import set_blocks
from kopt.synth.inductor.inductor import NAMESPACE, Generated, NotLiftable, returns_one_in_a_tuple
from kopt.synth.inductor.kernel import Kernel, Source
from kopt.synth.inductor.naming import name_kernel, origins_of_kernels

_DROPPED = re.compile(
    r"args\.clear\(|assert_(?!size_stride)\w+\(|torch\.cuda\.set_device\("
    r"|\w*stream\w* = get_raw_stream\(|\w+ = copy_(if_)?misaligned\("
)
_LIBRARY = {"bias_addmm": "torch.addmm", "mm_dtype": "torch.mm", "bmm_dtype": "torch.bmm"}
_SIZE_PARAMETER = re.compile(r"ks\d+|\w+numel")
_LITERALS = {"inf": 'float("inf")', "nan": 'float("nan")'}


def _parse(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


class WrapperLifter(ast.NodeTransformer):
    def __init__(self, generated: Generated, emitter: Emitter) -> None:
        self.generated = generated
        self.emitter = emitter
        self.program = emitter.program
        self.kernels: dict[str, Kernel] = {}
        self.launches = 0
        self._sources: dict[str, Source] = {}
        self._origins = origins_of_kernels(generated)
        self._read: dict[tuple[str, str], Kernel] = {}
        self._sizes: dict[str, Size] = {emit_size(size): size for size in generated.sizes.free.values()}
        self._sizes |= {
            symbol.name: generated.sizes.create_symintnode(symbol, hint=None) for symbol in _drawn(generated)
        }
        self._formulas: dict[str, ast.expr] = {}  # of the sizes that Inductor names, as they stand at this statement
        numbers = (each for node in emitter.graph.nodes for each in leaves_of([node.args, node.kwargs]))
        self._is_wide = any(isinstance(each, torch.SymInt) and largest(each) >= 2**31 for each in numbers)
        self._given: dict[str, Any] = {}  # graph nodes, by Inductor's names for them
        self._buffers: dict[str, str] = {}
        self._pending: list[str] = []  # what must run before the statement being rewritten
        self._only_reads = False  # whether the expression being rewritten is known not to be written to

    def lift(self) -> tuple[list[str], list[str]]:
        """Statements, and an expression for each tensor that they compute."""
        statements = ast.parse(self.generated.code).body
        for each in statements:
            if isinstance(each, ast.Assign) and isinstance(each.value, ast.Call):
                compiler = ast.unparse(each.value.func)
                if compiler == "async_compile.triton":
                    name = ast.unparse(each.targets[0])
                    self._sources[name] = Source(ast.literal_eval(each.value.args[1]))
                elif compiler.startswith("async_compile."):
                    raise NotLiftable("Inductor wrote a kernel that is not Triton")
        call = next(each for each in statements if isinstance(each, ast.FunctionDef) and each.name == "call")
        *body, returned = self._flatten(call.body)
        lines = []
        for statement, following in zip(body, [*body[1:], returned], strict=True):
            if self._hands_over(statement, following) or self._only_restates(statement):
                continue
            text = self._statement(statement)
            lines += [*self._pending, *text.splitlines()]
            self._pending.clear()
            self.emitter.has_launched |= isinstance(statement, ast.Expr)
        results = [ast.unparse(self.visit(each)) for each in returned.value.elts]
        return _merge_deletions(lines + self._pending), results

    def _flatten(self, statements: list[Any]) -> Iterator[Any]:
        for statement in statements:
            if isinstance(statement, ast.With):
                yield from self._flatten(statement.body)
            elif isinstance(statement, ast.Assign) and ast.unparse(statement.value) == "args":
                names = [each.id for each in ast.walk(statement.targets[0]) if isinstance(each, ast.Name)]
                self._given = dict(zip(names, self.generated.inputs, strict=True))
            elif not _DROPPED.match(ast.unparse(statement)):
                yield statement

    def _only_restates(self, statement: ast.stmt) -> bool:
        """Whether it names a size that has a formula, or checks the layout of something given."""
        match statement:
            case ast.Assign([ast.Name(name)], formula) if _is_size_name(name):
                self._formulas[name] = formula
                return True
            case ast.Assign([ast.Name(name)]):
                return name in self._sizes and not depends_on_data(self._sizes[name])
            case ast.Expr(ast.Call(ast.Name("assert_size_stride"), [ast.Name(name), *rest])):
                return name in self._given or NAMESPACE in ast.unparse(rest[-1])
        return False

    def _size(self, expression: ast.expr) -> Size:
        scope = {"math": math, "torch": torch, "max": torch.sym_max, "min": torch.sym_min, **self._sizes}
        named = {each.id for each in ast.walk(expression) if isinstance(each, ast.Name)} & self._formulas.keys()
        with self.generated.sizes.suppress_guards():
            return eval(ast.unparse(expression), scope, {name: self._size(self._formulas[name]) for name in named})

    def _hands_over(self, statement: ast.stmt, following: ast.stmt) -> bool:
        """`buf4 = buf3; del buf3` only renames a buffer, so the old name goes on."""
        found = re.fullmatch(r"(\w+) = (\w+); del \2", f"{ast.unparse(statement)}; {ast.unparse(following)}")
        if not found or found[2] not in self._buffers or found[1] in self._buffers:
            return False
        self._buffers[found[1]] = self._buffers.pop(found[2])
        return True

    def _statement(self, statement: ast.stmt) -> str:
        if isinstance(statement, ast.Delete):
            names = [self._buffers[name] for name in map(ast.unparse, statement.targets) if name in self._buffers]
            return f"del {', '.join(names)}" if names else ""
        match statement:
            case ast.Expr(ast.Call(ast.Name("assert_size_stride"), [buffer, _, stride, *_])):
                # At another size a library may lay its result out in another way.
                name, wanted = (ast.unparse(self.visit(each)) for each in (buffer, stride))
                return f"{name} = {self.program.support('_strided')}({name}, {wanted})"
        return ast.unparse(self.visit(statement))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        name = node.id
        if name in self._formulas:
            return self.visit(copy.deepcopy(self._formulas[name]))
        if name in self._sizes and not depends_on_data(self._sizes[name]):
            return node
        if isinstance(self._given.get(name), SYMBOLIC):
            return _parse(emit_size(self._given[name]))
        if name == "math":
            self.program.share("import math")
            return node
        if name in self._given:
            self.emitter.load(self._given[name])
            self._pending += [] if self._only_reads else self.emitter.before_writing(self._given[name])
            return ast.Name(self.emitter.names[self._given[name]])
        if isinstance(node.ctx, ast.Store) and name not in self._buffers:
            self._buffers[name] = self.program.name(name, local=True)
        if name in self._buffers:
            return ast.Name(self._buffers[name])
        if name in self.generated.constants:
            return self._constant(name)
        if name == "aten":
            return _parse("torch.ops.aten")
        if name in _LITERALS:
            return _parse(_LITERALS[name])
        if name != "torch" and not hasattr(builtins, name):
            raise NotLiftable(f"Inductor's host code needs {name}")
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function = ast.unparse(node.func)
        owner, _, member = function.rpartition(".")
        if member == "run" and owner in self._sources:
            return self._kernel_launch(owner, node)
        if function == "device":
            kind = ast.literal_eval(node.args[0] if node.args else node.keywords[0].value)
            return ast.Name("device") if kind == self.emitter.graph.device.type else ast.Constant(kind)
        if re.match(r"torch\.ops\.(inductor|inductor_prims|higher_order)\.", function):
            raise NotLiftable(f"Inductor's host code needs {function}")

        is_ours = function.startswith(f"torch.ops.{NAMESPACE}.")
        launch = self.generated.launches[function.split(".")[3]] if is_ours else None
        only_reads = self._only_reads or (launch is not None and not launch.target.mutates)
        args = [self._argument(each, only_reads) for each in node.args]
        named = {each.arg: self._argument(each.value, only_reads) for each in node.keywords}
        if launch is not None:
            self.emitter.has_launched = True
            args += [named[f"tensor{index}"] for index in range(len(args), len(args) + len(named))]
            return _parse(self.emitter.launch(launch, args) + "[0]" * returns_one_in_a_tuple(launch))
        if function.startswith("empty_strided_"):
            device = "device" if function.endswith(self.emitter.graph.device.type) else "'cpu'"
            return _parse(f"torch.empty_strided({args[0]}, {args[1]}, dtype={args[2]}, device={device})")
        if function == "reinterpret_tensor":
            if args[3:] in ([], ["0"]):
                return _parse(f"{args[0]}.as_strided({args[1]}, {args[2]})")
            function = self.program.support("_view")
        elif owner == "extern_kernels":
            function = _LIBRARY.get(member, f"torch.{member}")
            if not hasattr(torch, function.removeprefix("torch.")):
                raise NotLiftable(f"Inductor's host code needs its own {member}")
        else:
            function = ast.unparse(self.visit(node.func))
        return _parse(f"{function}({', '.join([*args, *(f'{key}={each}' for key, each in named.items())])})")

    def _argument(self, node: ast.expr, only_reads: bool) -> str:
        outer, self._only_reads = self._only_reads, only_reads
        text = ast.unparse(self.visit(node))
        self._only_reads = outer
        return text

    def _kernel_launch(self, original_name: str, node: ast.Call) -> ast.expr:
        given = dict(zip(self._sources[original_name].parameters, node.args, strict=True))
        sizes = {name: self._size(each) for name, each in given.items() if _SIZE_PARAMETER.fullmatch(name)}
        kernel = self._kernel(original_name, sizes)
        self.launches += 1
        texts = {name: self._argument(given[name], name.startswith("in_ptr")) for name in kernel.passed}
        args = [*texts.values(), *kernel.symbols, *(f"{key}={each!r}" for key, each in kernel.options.items())]
        if self.emitter.graph.device.type == "cuda":
            args.append("num_stages=1")
        return _parse(f"{kernel.name}[{kernel.grid(self.program, texts)}]({', '.join(args)}, **{kernel.table})")

    def _kernel(self, original_name: str, sizes: dict[str, Size]) -> Kernel:
        """Launches with the same code and grid share a kernel and its knobs, whichever layer or graph they are in."""
        use = original_name, repr([None if depends_on_data(size) else size for size in sizes.values()])
        if use not in self._read:
            source, device = self._sources[original_name], self.emitter.graph.device
            kernel = source.read(sizes, self.program, device, is_wide=self._is_wide)
            set_blocks(kernel, device)
            # The grid counts too: a size that needs no mask appears nowhere in the body.
            extents = [each.parameter or emit_size(each.extent) for each in kernel.axes.values()]
            code = repr((ast.unparse(kernel.function.args), kernel.body, kernel.grid_type, extents, kernel.choices))
            if self.program.lifted.setdefault(code, kernel) is kernel:
                name_kernel(kernel, self._origins.get(original_name, []), self.program)
                self.program.define(kernel)
            self._read[use] = self.program.lifted[code]
        self.kernels[self._read[use].name] = self._read[use]
        return self._read[use]

    def _constant(self, name: str) -> ast.expr:
        tensor = self.generated.constants[name]
        device = "device" if tensor.device.type == self.emitter.graph.device.type else "'cpu'"
        content = f"torch.tensor({self.emitter.literal(tensor.tolist(), {})}, dtype={tensor.dtype}, device={device})"
        return _parse(self.emitter.prepared(name, content))


def _is_size_name(name: str) -> bool:
    return name.endswith("numel") or re.fullmatch(r"ps\d+", name) is not None


def _drawn(generated: Generated) -> list[Any]:
    """The whole numbers that depend on the data."""
    env = generated.sizes
    return [symbol for symbol in env.var_to_range if symbol.is_integer and symbol not in env.backed_var_to_val]


def _merge_deletions(lines: list[str]) -> list[str]:
    merged: list[str] = []
    for line in lines:
        if line.startswith("del ") and merged and merged[-1].startswith("del "):
            merged[-1] += f", {line.removeprefix('del ')}"
        else:
            merged.append(line)
    return merged
