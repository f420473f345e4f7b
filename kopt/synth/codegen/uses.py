"""One use of kernels that are written as ordinary modules.

A kernel's body and its launcher take sizes, switches and functions as arguments, and a seed has one copy of each. A
use adds what is its own: functions for its prologue and epilogue, an entry kernel that hands the body those and its
sizes, that kernel's knobs, and a launcher that allocates the results. So each use is compiled for its own sizes, and is
timed and tuned under its own name. Equal uses have equal text, and share one copy.

Whatever tensors the generated functions read, and the free sizes that they or the entry kernel name, are the use's
`operands`. A launcher gets them as a tuple and passes them on with a star. A body gets them as a tuple again, and
passes that to the functions.
"""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.addresses import Tile, index_type, strides_over
from kopt.synth.codegen.formulas import CASTS
from kopt.synth.codegen.host import Host, function_text, symbols_named
from kopt.synth.codegen.knobs import LAUNCH_OPTIONS, Knobs
from kopt.synth.codegen.opcodes import literal
from kopt.synth.codegen.pointwise import Chain, emit_calls, operation_of
from kopt.synth.codegen.sizes import emit_size, emit_tuple
from kopt.synth.graph.ir import Graph, is_call, value
from kopt.synth.graph.shapes import leaves_of
from kopt.synth.graph.sizes import SYMBOLIC
from kopt.synth.graph.specs import TensorSpec, spec_of

_STATE_NAMES = ("weight", "bias", "running_mean", "running_var")
_MOST_NAMED = 3  # operations in a kernel's name


@dataclass(frozen=True)
class Name:
    """Of something in the generated code."""

    text: str

    @property
    def knobs(self) -> Name:
        """A kernel's table."""
        return Name(f"{self.text.upper()}_KNOBS")


class Parameter(Name):
    """Bound to a body's parameter, or inside a tuple that is, it becomes a parameter of the entry kernel.

    So a body can take any number of descriptors, which Triton 3.6 cannot pass to a kernel in a tuple.
    """


def fused_name(operations: Sequence[str], main: str = "") -> str:
    """After the main operation, or else the first, and the last few."""
    main = main or next(iter(operations), "cast")
    others = [each for each in dict.fromkeys(reversed(operations)) if each != main][::-1]
    return "_".join(["fused", main, *others[1 - _MOST_NAMED :]])


def fusion_summary(operations: Sequence[str]) -> str:
    return f"Fuses {', '.join(operations) or 'casts'}."


class Use:
    def __init__(self, name: str, summary: str) -> None:
        self.name, self.summary = name, summary
        self.operands: dict[fx.Node, str] = {}
        self._arguments: dict[str, fx.Node | list[fx.Node]] = {}
        self._outputs: dict[str, TensorSpec] = {}
        self._modules: set[str] = set()
        self._kernels = 0
        self._symbols: set[str] = set()
        # Text is made last, when all operands are known.
        self._definitions: list[Callable[[], str]] = []
        self._statements: list[Callable[[], str]] = []

    @classmethod
    def fusing(cls, calls: Iterable[fx.Node], main: fx.Node | None = None, also: Sequence[str] = ()) -> Use:
        """Named after these calls, which come in the order in which they run, and what it `also` does at the end."""
        operations = [*(operation_of(each) for each in calls if each is main or not is_call(each, *CASTS)), *also]
        return cls(fused_name(operations, operation_of(main) if main else ""), fusion_summary(operations))

    def operand(self, tensor: fx.Node, stem: str = "") -> str:
        """The name of its pointer in generated functions. It says what the tensor is, but not of which layer."""
        if tensor not in self.operands:
            attribute = tensor.meta.get("source", "").rpartition(".")[2]
            stem = stem or (attribute if attribute in _STATE_NAMES else "operand")
            self.operands[tensor] = _unused(stem, self._taken)
        return self.operands[tensor]

    def function(self, role: str, parameters: Sequence[str], lines: Sequence[str]) -> Name:
        """A device function, which takes `operands` after these parameters."""
        name = f"{self.name}_{role}"
        self._symbols.update(symbols_named(lines))

        def text() -> str:
            words = set(re.findall(r"\w+", "\n".join(lines)))
            taken = [f"{each} = operands[{at}]" for at, each in enumerate(self._passed) if each in words]
            return function_text(name, [*parameters, "operands"], [*taken, *lines], "@triton.jit")

        self._definitions.append(text)
        return Name(name)

    def reader(self, role: str, chain: Chain, tile: Tile, dtype: torch.dtype = torch.float32) -> Name:
        """`f(*indices, operands)` gives a tile of the chain's result in `dtype`, with zeros where it is masked."""
        pointer, source = self.operand(chain.source, "source"), value(chain.source)
        is_plain = not chain.nodes and source.dtype == dtype
        lines = [*tile.mask_lines(), f"x = {tile.load(pointer, chain.source, widened=not is_plain)}"]
        lines += chain.lines("x", lambda each: tile.load(self.operand(each), each))
        varying = tile.offsets(strides_over(chain.source, tile.shape))
        level = [index for index in tile.unmasked if index not in varying and tile.indices[index]]
        lines += [f"x += tl.zeros({index}.shape, x.dtype)" for index in level]
        if (mask := tile.mask(tile.indices)) and (chain.nodes or mask != tile.mask(varying)):
            lines.append(f"x = tl.where({mask}, x, 0.0)")
        narrowing = "" if is_plain or dtype == torch.float32 else f".to({_triton_type(dtype)})"
        return self.function(role, tile.parameters, [*lines, f"return x{narrowing}"])

    def epilogue(
        self, role: str, calls: Sequence[fx.Node], tile: Tile, given: Mapping[fx.Node, str], bias: fx.Node | None = None
    ) -> Name:
        """`f(*tiles, *indices, operands)` gives the last call's result from the fp32 tiles of the `given` tensors.

        `bias` is first added to the first of them. It must broadcast to the tile's shape, as every operand does.
        """
        lines = self._finishing(calls, tile, given, bias)
        return self.function(
            role, [*given.values(), *tile.parameters], [*lines, f"return {next(iter(given.values()))}"]
        )

    def writer(self, role: str, chain: Chain, tile: Tile, strides: Sequence[int], bias: fx.Node | None = None) -> Name:
        """`f(out, y, *indices, operands)` adds the bias to `y`, applies the chain, then stores and returns it."""
        lines = self._finishing(chain.nodes, tile, {chain.source: "y"}, bias)
        return self.function(
            role, ["out", "y", *tile.parameters], [*lines, tile.store("out", strides, "y"), "return y"]
        )

    def kernel(self, body: Any, knobs: Knobs | None = None, role: str = "", summary: str = "", /, **bound: Any) -> Name:
        """An entry kernel that calls `body` with these arguments, the operands and the knobs.

        It takes the body's other parameters itself, in their order, with the operands one by one and then the knobs.
        Bound arguments may be sizes, numbers, strings, dtypes, names, device functions, tensors (which join the
        operands) and tuples of these.
        """
        name = "_".join(filter(None, [self.name, role, "kernel"]))
        tuned = [each for each in knobs.settings[0] if each not in LAUNCH_OPTIONS] if knobs else []
        assert body.fn.__name__ not in (self.name, name), "a use would hide its own body"
        signature = inspect.signature(body.fn).parameters
        constants = {
            key: self._text(item, lambda node, key=key: self.operand(node, key), True) for key, item in bound.items()
        }
        self._modules.add(body.fn.__module__)
        self._kernels += 1
        self._symbols.update(symbols_named(constants.values()))

        def text() -> str:
            parameters: list[str] = []
            passed = []
            for key, parameter in signature.items():
                if key in constants or key in tuned:
                    parameters += [each.text for each in leaves_of(bound.get(key)) if isinstance(each, Parameter)]
                    passed.append(f"{key}={constants.get(key, key)}")
                elif key == "operands":
                    parameters += self._passed
                    passed.append(f"operands={emit_tuple(self._passed)}")
                elif parameter.default is parameter.empty:
                    own = _unused(key, self.operands.values())
                    parameters.append(own if parameter.annotation is parameter.empty else f"{own}: tl.constexpr")
                    passed.append(f"{key}={own}")
            parameters += [f"{each}: tl.constexpr" for each in tuned]
            lines = [f'"""{summary or self.summary}"""', *_call_lines(body.fn.__name__, passed)]
            # Left to itself, Triton would compile again for a size of 1, and for a multiple of 16.
            unspecialised = [*getattr(body, "do_not_specialize", ()), *sorted(self._symbols & set(parameters))]
            decorator = "@gluon.jit" if body.is_gluon() else "@triton.jit"
            decorator += f"(do_not_specialize={unspecialised!r})" * bool(unspecialised)
            tables = f"{knobs.tables(name)}\n\n\n" if knobs else ""
            return tables + function_text(name, parameters, lines, decorator)

        self._definitions.append(text)
        return Name(name)

    def output(self, layout: TensorSpec, name: str = "out") -> Name:
        """A result, which the use allocates and returns."""
        self._outputs[name] = layout
        return Name(name)

    def include(self, module: ModuleType) -> None:
        """Generated functions may call what this module defines."""
        self._modules.add(module.__name__)

    def call(self, launcher: Callable[..., Any], result: str = "", /, **arguments: Any) -> Name:
        """Runs a function on the host, and names its result.

        Arguments are as for `kernel`, or lists of tensors. A dict arrives as a tuple: its keys only name the tensors.
        """
        self._modules.add(launcher.__module__)
        given = {key: self._host_argument(key, item) for key, item in arguments.items()}

        def text() -> str:
            passed = [f"{key}={each}" for key, each in given.items()]
            if "operands" in inspect.signature(launcher).parameters:
                passed.append(f"operands={emit_tuple(self._passed)}")
            return "\n".join(_call_lines(f"{result} = " * bool(result) + launcher.__name__, passed))

        self._statements.append(text)
        return Name(result)

    def index_type(self, *others: fx.Node | int) -> torch.dtype:
        """For the operands and the outputs so far, for these tensors, and for arrays of so many elements."""
        layouts = [spec_of(value(each)) for each in (*self.operands, *others) if isinstance(each, fx.Node)]
        counts = (each for each in others if not isinstance(each, fx.Node))
        return index_type([*layouts, *self._outputs.values()], *counts)

    def launch(
        self, graph: Graph, *, mutates: Collection[fx.Node] = (), returns: TensorSpec | Sequence[TensorSpec] = ()
    ) -> fx.Node:
        """Adds the use to the graph. It gives its output, or a tuple of several, or what its last call `returns`."""
        arguments = self._arguments | {name: node for node, name in self.operands.items()}
        first, tensor = next(iter(arguments.items()))
        calls = [text() for text in self._statements]
        calls[-1] = "return " * bool(returns) + calls[-1]
        statements = "\n".join(calls).splitlines()
        device = f"{first}{'[0]' * isinstance(tensor, list)}.device"
        definitions = [text() for text in self._definitions]
        host = Host(
            self.name, list(arguments), device, self._outputs, statements, definitions, self._kernels, self._modules
        )
        layouts = list(self._outputs.values())
        return graph.launch(
            host.launcher(),
            *arguments.values(),
            returns=returns or (layouts[0] if len(layouts) == 1 else layouts or None),
            mutates=[
                at for at, each in enumerate(arguments.values()) if not isinstance(each, list) and each in mutates
            ],
        )

    @property
    def _passed(self) -> list[str]:
        return [*self.operands.values(), *sorted(self._symbols)]

    @property
    def _taken(self) -> list[str]:
        return [*self._arguments, *self.operands.values(), *self._outputs]

    def _finishing(
        self, calls: Sequence[fx.Node], tile: Tile, given: Mapping[fx.Node, str], bias: fx.Node | None
    ) -> list[str]:
        variable = next(iter(given.values()))
        lines = tile.mask_lines() + ([f"{variable} += {tile.load(self.operand(bias, 'bias'), bias)}"] if bias else [])
        return lines + emit_calls(calls, given, variable, lambda each: tile.load(self.operand(each), each))

    def _host_argument(self, key: str, item: Any) -> str:
        if isinstance(item, dict):
            return emit_tuple([self._host_argument(*each) for each in item.items()])

        def parameter(tensors: fx.Node | list[fx.Node]) -> str:
            name = _unused(key, self._taken)
            self._arguments[name] = tensors
            return name

        return parameter(item) if isinstance(item, list) else self._text(item, parameter, False)

    def _text(self, item: Any, name_of: Callable[..., str], in_kernel: bool) -> str:
        if isinstance(item, fx.Node):
            return name_of(item)
        if isinstance(item, Name):
            return item.text
        if isinstance(item, tuple):
            return emit_tuple([self._text(each, name_of, in_kernel) for each in item])
        if isinstance(item, SYMBOLIC):
            return emit_size(item)
        if isinstance(item, torch.dtype):
            return _triton_type(item) if in_kernel else str(item)
        if hasattr(item, "fn"):  # a device function of a module
            self._modules.add(item.fn.__module__)
            return item.fn.__name__
        return literal(item) if isinstance(item, float) else repr(item).replace("'", '"')


def _unused(stem: str, taken: Iterable[str]) -> str:
    taken = set(taken)
    numbered = (f"{stem}_{count}" for count in itertools.count(2))
    return next(name for name in itertools.chain([stem], numbered) if name not in taken)


def _triton_type(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "tl.")


def _call_lines(function: str, arguments: Sequence[str]) -> list[str]:
    """As many arguments to a line as fit."""
    lines = [f"{function}(", "   "]
    for each in arguments:
        if len(lines[-1]) + len(each) > 112:
            lines.append("   ")
        lines[-1] += f" {each},"
    return [*lines, ")"]
