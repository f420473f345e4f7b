"""Walks through a graph, and puts stages in place of its matmuls, its attention, its norms and its rotations."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from kopt.synth.codegen.formulas import CASTS, HALVES
from kopt.synth.codegen.pointwise import operation_of
from kopt.synth.elements import indices
from kopt.synth.elements.indices import Count, count_of
from kopt.synth.elements.reader import Position, Reader, Unreadable, is_moved_in_each_call
from kopt.synth.elements.values import ZERO, Substitution, Value
from kopt.synth.graph.ir import Graph, is_call, is_random, is_view, only_user, reads_data, storages, value, written_by
from kopt.synth.graph.sizes import depends_on_data, is_fixed
from kopt.synth.kernels.layers.fusion import Fusion, Held, Pattern, digits_of
from kopt.synth.kernels.layers.stages import Matrix, Part, Stage, add_stage, tensors_in
from kopt.synth.kernels.layers.sums import SummingReader
from kopt.synth.patterns import attention
from kopt.synth.patterns.linears import LINEARS
from kopt.synth.patterns.norms import Norm, find_norms
from kopt.synth.patterns.rope import find_ropes

aten = torch.ops.aten

_WIDEST_ROW = 16384  # that a program holds
_WIDEST_HEAD = 256
_MOST_MOVED = 32  # calls that are brought forward, so that a kernel can read their result


@dataclass(frozen=True)
class PlainNorm:
    norm: Norm
    source: Value
    gain: Value | None
    bias: Value | None


class Plan:
    """Stages are added in the graph's order, each where the first call that it replaces was."""

    def __init__(self, graph: Graph, dtypes: Collection[torch.dtype] = HALVES) -> None:
        self.graph, self.dtypes = graph, dtypes  # those of the matmuls and the attention that it takes
        self.written = graph.written_storages()
        found: list[Pattern] = [*find_ropes(graph).values(), *find_norms(graph).values()]
        self.patterns = {call: each for each in found for call in each.calls}
        self.last_rows: Stage | None = None
        self.may_skip_rows = False  # an attention so far has a mask for each sequence, which may hide padding

    def size(self, count: Count) -> Any:
        """As the graph's calls take it."""
        env = self.graph.sizes
        return count if type(count) is int else env.create_symintnode(count, hint=env.value_at(count, env.example))

    def reader(self) -> Reader:
        """For an epilogue's operands. A mask is cheaper to convert than to load converted."""

        def inlines(node: fx.Node) -> bool:
            is_mask = is_call(node, *CASTS) and not value(node.args[0]).is_floating_point()
            return is_mask or is_moved_in_each_call(node) or not value(node).is_floating_point()

        return Reader(self.graph, inlines)

    def fusion(self, part: Part, held: dict[fx.Node, Held], at: fx.Node) -> Fusion:
        def can_read(item: Value) -> bool:
            return self.are_ready(tensors_in([item]), at)

        fusion = Fusion(part, held, self.reader(), self.patterns, can_read)
        fusion.grow(at)
        return fusion

    def are_ready(self, tensors: Iterable[fx.Node], at: fx.Node) -> bool:
        return self._to_move(tensors, at) is not None

    def bring_forward(self, tensors: Iterable[fx.Node], at: fx.Node) -> None:
        for node in self._to_move(tensors, at) or ():
            at.prepend(node)

    def _to_move(self, tensors: Iterable[fx.Node], at: fx.Node) -> list[fx.Node] | None:
        """The calls that must come before `at` for these to be read there. None if they cannot."""
        moved: set[fx.Node] = set()
        pending = list(tensors)
        while pending:
            node = pending.pop()
            if storages(node) & self.written and self._is_written_from(node, at):
                return None
            if node < at or node in moved:
                continue
            is_planned = node in self.patterns or is_call(node, *LINEARS, *attention.ANCHORS) or node is at
            is_pure = not (written_by(node) or is_random(node) or reads_data(node) or storages(node) & self.written)
            is_ours = isinstance(node.target, Stage | Matrix) or (is_planned and not self.graph.is_weight(node))
            if is_ours or not is_pure or len(moved) == _MOST_MOVED:
                return None
            moved.add(node)
            pending += node.all_input_nodes
        return sorted(moved)

    def _is_written_from(self, tensor: fx.Node, at: fx.Node) -> bool:
        later = (each for writer in self.graph.writers() if not writer < at for each in written_by(writer))
        return any(storages(each) & storages(tensor) for each in later)

    def commit(self, stage: Stage, fusions: Sequence[Fusion], at: fx.Node) -> None:
        """Adds the stage before `at`, unless it is there already, with the results of these fusions as its outputs."""
        results = [(each.part, node, each.held[node]) for each in fusions for node in each.results()]
        self.bring_forward(tensors_in(held.value for *_, held in results), at)
        if stage.node is None:
            add_stage(self.graph, stage, at)
        for fusion in fusions:
            fusion.part.run = max([1, *(step.run for step in fusion.steps)])
        matrices = [
            stage.add_output(self.graph, part, held.value, self.size(part.rows), part.width, value(node).dtype)
            for part, node, held in results
        ]
        stage.declare_reads()
        # Later results first: an earlier one may feed them.
        for (part, node, held), matrix in sorted(zip(results, matrices, strict=True), key=lambda each: each[0][1])[
            ::-1
        ]:
            self.replace(node, matrix, part, held.position)

    def replace(self, old: fx.Node, matrix: fx.Node, part: Part, position: Position) -> None:
        """`old` becomes a view of the matrix, whose row and column are at that position."""
        digits, graph = digits_of(position, part), self.graph
        assert digits is not None
        stored = sorted(digits, key=lambda each: (each.counter.source != "row", -indices.magnitude(each.unit)))
        with graph.before(matrix.next):
            new = matrix
            if stored != digits:
                new = graph.call(aten.reshape.default, new, [self.size(each.size) for each in stored])
                new = graph.call(aten.permute.default, new, [stored.index(each) for each in digits])
            new = graph.call(aten.reshape.default, new, list(value(old).shape))
        graph.replace(old, new)
        changed = {old, *self._refresh_after(new)}
        for call, pattern in list(self.patterns.items()):
            if call._erased or not changed.isdisjoint(pattern.operands):
                del self.patterns[call]
            elif pattern.source is old:
                self.patterns[call] = replace(pattern, source=new)

    def _refresh_after(self, node: fx.Node) -> list[fx.Node]:
        """Views are read by their strides, so those must be up to date. Returns the calls whose layouts are new."""
        pending, changed = sorted(node.users), []
        while pending:
            user = heapq.heappop(pending)
            before = user.meta.get("val")
            self.graph.refresh([user])
            if user.meta.get("val") is not before:
                changed.append(user)
                for each in user.users:
                    heapq.heappush(pending, each)
        return changed

    def add_attention(self, anchor: fx.Node) -> None:
        found = flash_attention_at(self.graph, anchor, self.dtypes)
        if found is None:
            return
        part = Part(indices.product([found.batch, found.queries]), found.heads * found.width)
        (batch, query), (head, feature) = divmod(part.row, found.queries), divmod(part.column, found.width)
        there = Substitution({"batch": batch, "head": head, "query": query, "feature": feature})
        position = [there.index(each) for each in found.position]
        if digits_of(position, part) is None:
            return
        self.may_skip_rows |= "batch" in found.mask.variables
        names = [operation_of(each) for each in found.calls if not is_view(each) and not is_call(each, *CASTS)]
        stage = add_stage(self.graph, Stage(names, [part], attention=found), found.result)
        matrix = stage.add_output(self.graph, part, ZERO, self.size(part.rows), part.width, value(found.result).dtype)
        stage.declare_reads()
        self.replace(found.result, matrix, part, position)

    def add_rows(self, pattern: Pattern) -> None:
        """A stage that starts with a norm or a rotation, and with the calls before it that nothing else has taken."""
        source, at = pattern.source, pattern.calls[0]
        tensor = value(source)
        if any(map(depends_on_data, tensor.shape)) or not tensor.numel() or self.graph.is_weight(source):
            return
        *leading, size = tensor.shape
        # Rows are counted as they lie in memory. A rotation takes all heads of a token as one row.
        order = sorted(range(len(leading)), key=lambda dim: -indices.magnitude(count_of(tensor.stride(dim))))
        is_wide = not isinstance(pattern, Norm) and len(order) > 2 and is_fixed(leading[order[-1]])
        heads = order[-1:] if is_wide else []
        tokens = order[: len(order) - len(heads)]
        part = Part(
            indices.product(leading[dim] for dim in tokens), indices.product([*(leading[d] for d in heads), size])
        )
        head, feature = divmod(part.column, size)
        found = dict(zip(tokens, indices.unflatten(part.row, [leading[dim] for dim in tokens]), strict=True))
        position = [*(found.get(dim, head) for dim in range(len(leading))), feature]
        if size > _WIDEST_ROW:
            return
        is_taken_over = all(not user < at for user in source.users) and not is_view(source)
        reader = SummingReader(self.graph, partial(self._serves_only, source if is_taken_over else None, {source}))
        try:
            held = Held(position, reader.element(source, position), source)
        except Unreadable:
            return
        fusion = self.fusion(part, {source: held}, at)
        fusion.in_memory = None if source in reader.inlined and is_taken_over else source
        if not fusion.can_read(held.value) or all(step.result is not pattern.result for step in fusion.steps):
            return
        before = [operation_of(each) for each in reader.inlined if not is_moved_in_each_call(each)]
        stage = Stage([*before, *fusion.operations], [part])
        if isinstance(pattern, Norm) and not reader.inlined and fusion.results() == [pattern.result]:
            vectors = (each and fusion.reader.element(each, position) for each in (pattern.gain, pattern.bias))
            stage.plain_norm = PlainNorm(pattern, held.value, *vectors)
        earlier = self.last_rows
        reads = tensors_in(fusion.held[each].value for each in fusion.results())
        if earlier and self._can_join(earlier, stage, reads):
            earlier.parts.append(part)
            earlier.plain_norm = None
            self.commit(earlier, [fusion], earlier.node)
        else:
            self.commit(stage, [fusion], at)
            self.last_rows = stage

    def _can_join(self, earlier: Stage, stage: Stage, reads: list[fx.Node]) -> bool:
        """As the queries' and the keys' do."""
        is_alike = earlier.operations == stage.operations and len(earlier.parts) == 1 and not earlier.node._erased
        is_fixed_input = not any(storages(each) & self.written for each in reads)
        return is_alike and is_fixed_input and self.are_ready(reads, earlier.node)

    def _serves_only(self, source: fx.Node | None, inlined: set[fx.Node], node: fx.Node) -> bool:
        """Whether a row stage should compute this call itself."""
        if node.meta.get("once") or node in self.patterns:
            return False
        if node is source or is_moved_in_each_call(node) or not value(node).is_floating_point():
            return True
        is_own = source is not None and all(user in inlined for user in readers_of(node))
        if is_own:
            inlined.add(node)
        return is_own


def readers_of(node: fx.Node) -> list[fx.Node]:
    """The calls that read it or a view of it, and the output node if it is returned."""
    found = []
    for user in node.users:
        is_alias = user.op == "call_function" and bool(storages(user)) and is_view(user)
        found += readers_of(user) if is_alias else [user]
    return found


def flash_attention_at(graph: Graph, anchor: fx.Node, dtypes: Collection[torch.dtype]) -> attention.Attention | None:
    found = attention.attention_at(graph, anchor)
    if found is None or graph.is_weight(found.result):
        return None
    cast = only_user(found.result)
    if cast and is_call(cast, *CASTS) and cast.args[0] is found.result and value(found.result).dtype not in HALVES:
        is_delayed = graph.can_delay_all(found.calls, cast) and not storages(cast) & graph.written_storages()
        found = replace(found, result=cast, calls=(*found.calls, cast)) if is_delayed else found
    operands = (found.query, found.key, found.values)
    own = {value(each).dtype for each in (found.result, *(each.tensor for each in operands))}
    sizes = (found.heads, found.depth, found.width)
    is_narrow = all(type(each) is int for each in sizes) and max(sizes[1:]) <= _WIDEST_HEAD
    is_dense = all(each.feature_stride == 1 for each in operands)
    is_known = not any(depends_on_data(size) for each in operands for size in value(each.tensor).shape)
    return found if len(own) == 1 and own <= set(dtypes) and is_narrow and is_dense and is_known else None
