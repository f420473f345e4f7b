"""A module's forward pass as a graph of ATen calls, and the edits that recipes make to it."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import fx

from kopt.synth.graph.domain import Domain, Guard
from kopt.synth.graph.effects import Change
from kopt.synth.graph.launcher import Launch, Launcher
from kopt.synth.graph.shapes import infer, layout_key, leaves_of, sizes_in, storage_of
from kopt.synth.graph.sizes import NeedsFixedSize, SizeEnv, depends_on_data
from kopt.synth.graph.specs import TensorSpec, spec_of

aten = torch.ops.aten

# FX wants sizes as nodes so that it can write a graph as code, which is never asked of these.
warnings.filterwarnings("ignore", "Raw Sym(Int|Float|Bool) value")


def value(item: Any) -> Any:
    """A node's fake tensor (shape, strides, dtype). Lists are mapped, and anything else is returned as it is."""
    return fx.node.map_arg(item, lambda node: node.meta["val"])


def arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by their names in its schema, with the defaults filled in."""
    named = {}
    for position, parameter in enumerate(node.target._schema.arguments):
        given = position < len(node.args)
        named[parameter.name] = (
            node.args[position] if given else node.kwargs.get(parameter.name, parameter.default_value)
        )
    return named


def is_call(item: Any, *targets: Any) -> bool:
    """Whether `item` is a call of one of these operators (`aten.add`) or overloads (`aten.add.Tensor`)."""
    if not isinstance(item, fx.Node) or item.op != "call_function":
        return False
    return item.target in targets or getattr(item.target, "overloadpacket", None) in targets


def only_user(node: fx.Node) -> fx.Node | None:
    """The one call that reads `node`; None if there are several, or if the module returns it."""
    users = list(node.users)
    return users[0] if len(users) == 1 and users[0].op == "call_function" else None


def nodes_in(item: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.node.map_arg(item, found.append)
    return found


def storages(node: fx.Node) -> set[int]:
    """Identifies the memory behind a node, which its views share."""
    return _storages_in(node.meta.get("val"))


def _storages_in(item: Any) -> set[int]:
    return {storage_of(leaf) for leaf in leaves_of(item) if isinstance(leaf, torch.Tensor)}


def is_view(node: fx.Node) -> bool:
    """Whether a call only looks at its arguments' memory in another way, or works out a size."""
    return storages(node) <= _storages_in(value(node.all_input_nodes)) and not written_by(node) and not reads_data(node)


def reads_data(node: fx.Node) -> bool:
    """Whether the host waits for this call's values, to learn a size or a number: `nonzero`, `item`, `x[mask]`."""
    return bool(node.meta.get("reads_data"))


def is_random(node: fx.Node) -> bool:
    """Attention and recurrent layers are tagged as random for their dropout, which is off."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tagged and not {"dropout", "dropout_p"} & {each.name for each in node.target._schema.arguments}


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that a call changes in place."""
    if isinstance(node.target, Launch):
        return nodes_in([node.args[position] for position in node.target.mutates])
    if not isinstance(node.target, torch._ops.OpOverload) or not _may_write(node.target):
        return []
    named = arguments(node)
    # The schemas of these norms do not admit that they update their running statistics.
    if "running_mean" in named and (named.get("training") or named.get("use_input_stats")):
        return nodes_in([named["running_mean"], named["running_var"]])
    parameters = node.target._schema.arguments
    return nodes_in([named[each.name] for each in parameters if each.alias_info and each.alias_info.is_write])


@cache
def _may_write(target: Any) -> bool:
    return target._schema.is_mutable or any(each.name == "running_mean" for each in target._schema.arguments)


@dataclass
class Graph:
    """Nodes in the order in which they run. Each holds a fake tensor, or several, that `value` reads.

    A placeholder's `meta["source"]` is the Python expression that yields it, and `meta["kind"]` is "input" or "state".
    The output node lists the tensors and sizes that `result` and `changes` name, then the new values of the attributes
    in `rebinds`.
    """

    fx: fx.Graph
    fake_mode: Any
    device: torch.device
    arguments: dict[str, Any] = field(default_factory=dict)  # by path: a placeholder, a free size or a plain value
    result: Any = None  # in the forms of `effects`
    changes: list[Change] = field(default_factory=list)
    rebinds: list[str] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)  # attributes that the first call creates or reshapes
    # "train" or "eval", if the graph holds in that mode, and the submodules that must then be in the other.
    modes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    counters: list[str] = field(default_factory=list)  # buffers that each call increments, and nothing reads
    # The inputs and the fills for which the module spares work that the graph does. None if no such thing is allowed.
    shortcuts: set[tuple[str, int]] | None = None
    visits_idle_experts: bool = False  # which the module skips; see `confirm_skips`
    guards: tuple[Guard, ...] = ()  # that its compiled code adds
    edits: int = 0

    def __post_init__(self) -> None:
        self._writers: list[fx.Node] | None = None  # calls that may change a tensor in place; some are erased
        self._varying: set[fx.Node] = set()  # known not to be weights

    @property
    def sizes(self) -> SizeEnv:
        return self.fake_mode.shape_env

    @property
    def domain(self) -> Domain:
        """The sizes at which it is valid."""
        return self.sizes.domain.narrowed(self.guards)

    @property
    def nodes(self) -> list[fx.Node]:
        return list(self.fx.nodes)

    @property
    def output(self) -> fx.Node:
        return next(iter(reversed(self.fx.nodes)))

    def find(self, *targets: Any) -> Iterator[fx.Node]:
        """The calls of these operators, in order. It is safe to edit meanwhile: removed calls are skipped."""
        for node in self.nodes:
            if not node._erased and is_call(node, *targets):
                yield node

    def launches(self) -> list[fx.Node]:
        return [node for node in self.fx.nodes if isinstance(node.target, Launch)]

    @contextmanager
    def before(self, node: fx.Node) -> Iterator[None]:
        """New calls go just before `node`, which is usually the last of the calls that they replace."""
        with self.fx.inserting_before(node):
            yield

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """Add a call of an ATen overload, such as `aten.sum.dim_IntList`."""
        given = value((args, kwargs))
        with self.fake_mode:
            result = infer(target, *given)
        node = self.fx.call_function(target, args, kwargs)
        node.meta.update(val=result, given=[target, *leaves_of(given)])
        if self._writers is not None and written_by(node):
            self._writers.append(node)
        return node

    def item(self, node: fx.Node, index: int) -> fx.Node:
        """One of a call's several results."""
        return self.call(operator.getitem, node, index)

    def launch(
        self,
        launcher: Launcher,
        *args: Any,
        returns: TensorSpec | Sequence[TensorSpec] | None,
        mutates: Sequence[int] = (),
    ) -> fx.Node:
        """Add a call of a launcher. Arguments are nodes, lists of nodes, sizes or literals.

        Each tensor arrives with exactly the shape and strides that `value` shows now. The launcher must return new
        tensors laid out as `returns` says, and may change only the arguments at the positions in `mutates`.
        """
        if any(map(depends_on_data, sizes_in(value(args)))):
            raise NeedsFixedSize("a launcher's argument has a size that depends on the data")
        expects = tuple(spec_of(value(node)) for node in nodes_in(args))
        results = tuple(returns) if isinstance(returns, Sequence) else returns
        return self.call(Launch(launcher, expects, results, tuple(mutates), self.device), *args)

    def replace(self, old: fx.Node, new: fx.Node, *, absorbed: Iterable[fx.Node] = ()) -> None:
        """Make the readers of `old` read `new`, and remove what is then unused.

        A call with a side effect (batch norm in training) stays unless it is `old` or is listed in `absorbed`.
        """
        old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
        self.remove(old, *absorbed)

    def remove(self, *nodes: fx.Node) -> None:
        """Drop these calls, side effects and all, once nothing reads them; then whatever fed only them."""
        self.edits += 1
        doomed = set(nodes)
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node._erased or node.users or node.op != "call_function":
                continue
            if node in doomed or not written_by(node):
                pending.extend(node.all_input_nodes)
                self.fx.erase_node(node)

    def prune(self) -> None:
        for node in reversed(self.nodes):
            if node.op != "output" and node.meta.get("kind") != "input" and not node.users and not written_by(node):
                self.fx.erase_node(node)

    def refresh(self, nodes: Iterable[fx.Node] | None = None) -> None:
        """Work out again the values that an edit may have changed, such as strides."""
        with self.fake_mode:
            for node in self.fx.nodes if nodes is None else nodes:
                if node.op != "call_function" or reads_data(node):  # inferred again, its size would be a new symbol
                    continue
                call = value((node.args, node.kwargs))
                given, before = [node.target, *leaves_of(call)], node.meta.get("given", ())
                if len(given) == len(before) and all(map(operator.is_, given, before)):
                    continue
                old, new = node.meta["val"], infer(node.target, *call)
                # Keeping a value that is as good spares all that follow.
                if not (before and _is_own(old, before) and _is_own(new, given) and layout_key(old) == layout_key(new)):
                    node.meta["val"] = new
                node.meta["given"] = given

    def writers(self) -> list[fx.Node]:
        """The calls that change a tensor in place."""
        candidates = self.fx.nodes if self._writers is None else self._writers
        self._writers = [node for node in candidates if not node._erased and written_by(node)]
        return self._writers

    def forget_writers(self) -> None:
        """After calls were added behind its back."""
        self._writers = None

    def written_storages(self) -> set[int]:
        return {key for node in self.writers() for written in written_by(node) for key in storages(written)}

    def can_delay(self, node: fx.Node, until: fx.Node) -> bool:
        """Whether `node` would read the same values if it ran at `until`: nothing between writes its arguments."""
        if self._writers is None:
            self.writers()
        end = until if node < until else self.output
        between = [each for each in self._writers or () if not each._erased and node < each < end]
        read = _storages_in(value(node.all_input_nodes)) if between else set()
        return not any(storages(written) & read for each in between for written in written_by(each))

    def can_delay_all(self, nodes: Iterable[fx.Node], until: fx.Node) -> bool:
        return all(self.can_delay(node, until) for node in nodes)

    def is_weight(self, node: fx.Node) -> bool:
        """Whether `node` is the same in every call: made of constants, and of weights that the call leaves alone."""
        if node in self._varying:
            return False
        written = self.written_storages()
        reader_of: dict[fx.Node, fx.Node | None] = {node: None}
        pending = [node]
        while pending:
            each = pending.pop()
            if each in self._varying or self.varies_by_itself(each, written):
                while each is not None:
                    self._varying.add(each)
                    each = reader_of[each]
                return False
            unseen = [argument for argument in each.all_input_nodes if argument not in reader_of]
            reader_of.update(dict.fromkeys(unseen, each))
            pending += unseen
        return True

    def varies_by_itself(self, node: fx.Node, written: set[int]) -> bool:
        """Whether it may differ between calls even if its arguments do not."""
        if node.meta.get("kind") == "input" or node.meta.get("varies") or node.meta.get("source") in self.rebinds:
            return True
        has_free_size = bool(sizes_in([node.meta.get("val"), node.args, node.kwargs]))
        return has_free_size or is_random(node) or bool(storages(node) & written)

    def once(self, node: fx.Node) -> fx.Node:
        """Compute `node` ahead of the call, and again only when a weight changes, if `is_weight` allows."""
        if self.is_weight(node):
            node.meta["once"] = True
        return node

    def fingerprint(self) -> str:
        """Equal for graphs that make the same calls, and do the same with the results."""
        position = {node: index for index, node in enumerate(self.nodes)}
        calls = [(getattr(node.target, "launcher", node.target), node.args, node.kwargs) for node in position]
        numbered = fx.node.map_arg(calls, lambda node: f"%{position[node]}")
        return repr((numbered, self.result, self.changes, self.rebinds))

    def copy(self) -> Graph:
        twin = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        twin.output(twin.graph_copy(self.fx, copies))
        given = {path: copies[each] if isinstance(each, fx.Node) else each for path, each in self.arguments.items()}
        return replace(self, fx=twin, arguments=given)

    def adopt(self, trial: Graph) -> None:
        """Becomes a copy of itself, on which edits have turned out well. Its former nodes are no longer its own."""
        vars(self).update(vars(trial))


def _is_own(result: Any, given: Sequence[Any]) -> bool:
    """Whether it is one tensor, in memory of its own."""
    return isinstance(result, torch.Tensor) and storage_of(result) not in _storages_in(given)
