"""A frame: a seed whose `compute` only calls the regions' functions, so that each can be replaced as text."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import fx

from kopt.records import digest
from kopt.records.briefing import GENERATED, FramedRegion
from kopt.source.regions import table_row
from kopt.synth import overhead
from kopt.synth.codegen.assemble import Draft, seed_source
from kopt.synth.codegen.emit import Emitter, path_of
from kopt.synth.codegen.program import Program
from kopt.synth.codegen.sizes import emit_size
from kopt.synth.context import Context
from kopt.synth.graph.ir import Graph, is_call, is_view, nodes_in, value
from kopt.synth.inductor import lift
from kopt.synth.recipes import RECIPES
from kopt.synth.regions.cutting import Piece, cut, is_anchor
from kopt.synth.regions.listing import free_sizes, plain_region, region_functions
from kopt.synth.rewrites import layout
from kopt.synth.rewriting import rewrite

_OWN_LAYOUT = {"layout_optimization": False}


@dataclass(frozen=True)
class _Kind:
    name: str
    pieces: list[Piece]
    code: str  # in plain PyTorch


class Frame:
    """`graphs` are the cases of a forward pass. Only the first, which is the most general, is cut."""

    def __init__(self, graphs: Sequence[Graph], task_source: str, context: Context) -> None:
        self.task_source, self.other_cases = task_source, graphs[1:]
        is_channels_last = context.target.is_gpu and bool(layout.convolutions(graphs[0]))
        self.context = replace(context, compiled=True, channels_last=is_channels_last)
        self.graph = rewrite(graphs[0], [], self.context).graph
        program = Program(task_source)
        self.kinds: list[_Kind] = []
        for pieces in cut(self.graph):
            name = program.name(_name_of(pieces[0]))
            self.kinds.append(_Kind(name, pieces, plain_region(name, self._graph_of(pieces[0]))))

    @property
    def is_large(self) -> bool:
        return sum(len(kind.pieces) for kind in self.kinds) > 1

    def listing(self) -> str:
        """The whole forward pass, for reading."""
        names = {node: path_of(node) if node.op == "placeholder" else node.name for node in self.graph.nodes}
        lines = []
        for number, (kind, piece) in enumerate(self._in_order()):
            names |= {node: f"x{number}{f'_{place}' if place else ''}" for place, node in enumerate(piece.outputs)}
            results = "".join(f"{names[node]}, " for node in piece.outputs).rstrip() + " = " * bool(piece.outputs)
            own = _renaming(kind.pieces[0], piece)
            lines.append(f"{results}{kind.name}({', '.join(map(names.__getitem__, piece.inputs))}){own}")
        returned = ", ".join(names[node] for node in nodes_in(self.graph.output.args))
        order = "\n".join([*_shortened(lines), f"# The call's results: {returned}"])
        return "\n\n\n".join([order, *(kind.code for kind in self.kinds)])

    def plain_source(self, *, replayed: bool = True) -> str:
        program = self._program()
        for kind in self.kinds:
            program.define(kind.code)
        return self._source(program, self.graph.copy(), [], replayed)

    def compiled_source(self) -> tuple[str, list[str]]:
        """With recipes and Inductor in each region, and the recipes that applied."""
        program, whole = self._program(), self.graph.copy()
        applied: dict[str, None] = {}
        for kind in self.kinds:
            rewritten = rewrite(self._graph_of(kind.pieces[0]), RECIPES, replace(self.context, offered={}))
            try:
                [draft] = lift(rewritten.graph, program, _OWN_LAYOUT).drafts
            except Exception:  # Inductor fails in many ways, or needs several parts. The region stays as it is.
                program.define(kind.code)
                continue
            graph, emitter = draft.emitter.graph, draft.emitter
            parameters = [*map(emitter.names.__getitem__, graph.arguments.values()), *free_sizes(graph)]
            lines = [f'"""{GENERATED}"""', *(line for line in draft.lines if line != "before_writing()")]
            program.define(region_functions(kind.name, emitter.preparations, parameters, lines, draft.results))
            whole.guards += graph.guards
            applied |= dict.fromkeys(rewritten.applied)
        others = [rewrite(graph, RECIPES, replace(self.context, offered={})).graph for graph in self.other_cases]
        return self._source(program, whole, lift(others, program, _OWN_LAYOUT).drafts, True), list(applied)

    def _program(self) -> Program:
        program = Program(self.task_source)
        for kind in self.kinds:
            program.name(kind.name)
            program.name(f"prepare_{kind.name}")
        return program

    def _in_order(self) -> list[tuple[_Kind, Piece]]:
        return sorted(((kind, piece) for kind in self.kinds for piece in kind.pieces), key=lambda pair: pair[1].number)

    def _graph_of(self, piece: Piece) -> Graph:
        graph = Graph(fx.Graph(), self.graph.fake_mode, self.graph.device)
        copies = {}
        for place, node in enumerate(piece.inputs):
            copies[node] = graph.fx.placeholder(node.name if node.op == "placeholder" else "x")
            copies[node].meta.update(val=value(node), kind="input", source=f"args[{place}]")
            graph.arguments[f"args[{place}]"] = copies[node]
        for node in (*piece.weights, *piece.calls):
            copies[node] = graph.fx.node_copy(node, copies.__getitem__)
        graph.fx.output(tuple(copies[node] for node in piece.outputs))
        return graph

    def _source(self, program: Program, whole: Graph, others: Sequence[Draft], replayed: bool) -> str:
        """`whole` is a copy of the graph, which the emitter may change."""
        emitter, twins = Emitter(whole, program, may_pause=False), dict(zip(self.graph.nodes, whole.nodes, strict=True))
        renamed, strided, table = program.support("_Renamed"), program.support("_strided"), program.name("PATHS")

        def text(node: fx.Node) -> str:
            if node.op == "placeholder":
                emitter.load(twins[node])
            return emitter.names[twins[node]]

        paths, lines = [], []
        in_order = self._in_order()
        last_reader = {node: piece for _, piece in in_order for node in piece.inputs if node.op != "placeholder"}
        for number, (kind, piece) in enumerate(in_order):
            paths.append(table_row(_as_framed(kind, len(free_sizes(whole))), map(path_of, piece.weights)))
            for weight in piece.weights:
                text(weight)
            given = f"device, {renamed}(weights, {table}[{number}])"
            prepared = emitter.prepared(str(number), f"prepare_{kind.name}({given})")
            call = f"{kind.name}({', '.join([given, prepared, *map(text, piece.inputs), *free_sizes(whole)])})"
            lines.append(f"[{', '.join(map(text, piece.outputs))}] = {call}")
            tensors = [node for node in piece.outputs if node in last_reader and torch.is_tensor(value(node))]
            lines += [f"{text(each)} = {strided}({text(each)}, {emit_size(value(each).stride())})" for each in tensors]
            spent = [node for node in piece.inputs if last_reader.get(node) is piece]
            lines += [f"del {text(node)}" for node in spent if self.graph.output not in node.users]
        program.define(f"{table} = [\n{''.join(paths)}]")
        draft = Draft(emitter, lines, [text(node) for node in nodes_in(self.graph.output.args)])
        is_replayed = replayed and overhead.ways_to_launch(self.graph, overhead.arithmetic_s(self.graph))[0]
        return seed_source([draft, *others], replayed=is_replayed)


def _as_framed(kind: _Kind, sizes: int) -> FramedRegion:
    """Views and copies come and go with the sizes, as where one is 1, so they are no part of the form."""
    piece = kind.pieces[0]
    calls = [
        (str(node.target), [each for each in node.args if isinstance(each, str)])
        for node in piece.calls
        if not is_view(node) and not is_call(node, torch.ops.aten.contiguous, torch.ops.aten.clone)
    ]
    form = digest(repr([calls, sizes, *map(len, (piece.inputs, piece.weights, piece.outputs))]))
    return FramedRegion(kind.name, form[:12], tuple(map(path_of, piece.weights)))


def _name_of(piece: Piece) -> str:
    """After the part of a layer that holds most of its weights, or else after its rarest large call."""
    parts = Counter(
        re.split(r"\.\d+\.", path_of(node))[-1].rpartition(".")[0].partition(".")[0] for node in piece.weights
    )
    words = [word for word, count in parts.items() if word.isidentifier() and 2 * count > len(piece.weights)]
    calls = Counter(node.target.overloadpacket.__name__ for node in piece.calls if is_anchor(node))
    words += sorted(calls, key=calls.__getitem__)
    return "_".join(["region", *words[:1]]).lower().replace("scaled_dot_product_", "")


def _renaming(first: Piece, piece: Piece) -> str:
    """A remark on the weights of a later use."""
    pairs = [(one, other) for one, other in zip(first.weights, piece.weights, strict=True) if one is not other]
    return f"  # with {path_of(pairs[0][1])} for {path_of(pairs[0][0])}, and so on" if pairs else ""


def _shortened(lines: Sequence[str], most: int = 24) -> list[str]:
    if len(lines) <= most:
        return list(lines)
    gap = f"# ... {len(lines) - most} more calls of these regions ..."
    return list(itertools.chain(lines[: most // 2], [gap], lines[-(most // 2) :]))
