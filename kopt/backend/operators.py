"""Saved kernels as torch.library operators, for graphs that torch.compile or torch.export goes on to own."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, fx

from kopt.backend.calls import expression_of
from kopt.backend.patterns import Match
from kopt.backend.server import Server, laid_out
from kopt.backend.sizes import function_of, tuple_text
from kopt.backend.splicing import Splice
from kopt.backend.subgraphs import Subgraph
from kopt.errors import InputError

# An operator names its bundle, and then the server that counts its calls. In another process any server of it will do.
_SERVERS: weakref.WeakValueDictionary[str, Server] = weakref.WeakValueDictionary()
_IN_GRAPHS: dict[str, Server] = {}  # a compiled or exported graph may outlive its model


def register(servers: Iterable[Server]) -> None:
    for server in servers:
        _SERVERS[server.bundle.key.digest] = server


def _server(name: str) -> Server:
    bundle = name.partition(":")[0]
    if server := _IN_GRAPHS.get(name) or _SERVERS.get(bundle):
        return _IN_GRAPHS.setdefault(name, server)
    raise InputError(f"This graph calls saved kernels that are not loaded ({bundle}). Call kopt.load(FOLDER) first.")


def _outputs(name: str, written: list[Tensor], read: list[Tensor], sizes: list[int]) -> list[Tensor]:
    server, parts = _server(name), (iter(read), iter(written))
    tensors = [next(parts[place in server.written]) for place in range(len(server.pattern.inputs))]
    if server.is_covered(*sizes):
        outputs = server.run(tensors, tuple(sizes), server.layouts_of(tensors))
    else:
        server.tally.miss("shape", "its sizes are not among those that were audited")
        with torch._C._DisableAutocast():
            outputs = server.original(tensors, sizes)
    taken, fresh = {tensor.untyped_storage()._cdata for tensor in tensors}, []
    for output in laid_out(outputs, server.output_strides(*sizes)):
        is_shared = output.untyped_storage()._cdata in taken or output.storage_offset()  # an operator's may not be
        fresh.append(torch.empty_like(output).copy_(output) if is_shared else output)
        taken.add(output.untyped_storage()._cdata)
    return fresh


def _empty_outputs(name: str, written: list[Tensor], read: list[Tensor], sizes: list[int]) -> list[Tensor]:
    server, device = _server(name), (read or written)[0].device
    specs = server.pattern.outputs
    shapes = function_of(server.names, tuple_text(tuple_text(spec.shape) for spec in specs))(*sizes)
    return [
        torch.empty_strided(shape, stride, dtype=getattr(torch, str(spec.dtype)), device=device)
        for spec, shape, stride in zip(specs, shapes, server.output_strides(*sizes), strict=True)
    ]


_LIBRARY = torch.library.Library("kopt", "DEF")
for _operator, _kind in (("kernels", "Tensor[]"), ("kernels_in_place", "Tensor(a!)[]")):
    _LIBRARY.define(f"{_operator}(str name, {_kind} written, Tensor[] read, SymInt[] sizes) -> Tensor[]")
    _LIBRARY.impl(_operator, torch._dynamo.disable(_outputs), "CompositeExplicitAutograd")
    _LIBRARY.impl(_operator, torch.library.fallthrough_kernel, "Autograd")  # no subgraph that needs gradients gets here
    torch.library.register_fake(f"kopt::{_operator}", _empty_outputs, lib=_LIBRARY)


def install(subgraph: Subgraph, choices: Sequence[tuple[Match, Server]]) -> None:
    """The choice is made now, and comparing symbolic sizes leaves Dynamo the guards for it. Raises `Mismatch`."""
    splice = Splice(subgraph)
    symbols = [splice.value(symbol) for symbol in subgraph.symbols]
    examples = [each.node.hint for each in symbols]
    match, server = next((each for each in choices if each[0](examples) is not None), choices[-1])
    sizes = match.sizes_of(*symbols)
    if not match.agrees(*symbols, *sizes):
        raise match.mismatch(examples)
    name = next((name for name, known in _IN_GRAPHS.items() if known is server), None)
    name = name or f"{server.bundle.key.digest}:{secrets.token_hex(4)}"
    _IN_GRAPHS[name] = server

    def node() -> fx.Node:
        written = [subgraph.inputs[place] for place in server.written]
        read = [node for node in subgraph.inputs if node not in written]
        operator = torch.ops.kopt.kernels_in_place if written else torch.ops.kopt.kernels
        numbers = [splice.number(expression_of(size)) for size in sizes]
        return splice.graph.call_function(operator.default, (name, written, read, numbers))

    splice.replace(node, match.outputs)
