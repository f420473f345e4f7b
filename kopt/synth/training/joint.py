"""Has AOTAutograd trace a forward graph together with its backward pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx
from torch._functorch.aot_autograd import aot_function
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table

from kopt.synth.graph.capture import new_fake_mode
from kopt.synth.graph.domain import Guard, symbol_of
from kopt.synth.graph.effects import NotCapturable
from kopt.synth.graph.ir import Graph, nodes_in, value
from kopt.synth.graph.launcher import Launch
from kopt.synth.graph.shapes import leaves_of
from kopt.synth.graph.sizes import SYMBOLIC, SizeEnv, general_answer
from kopt.synth.training.derived import Derived
from kopt.synth.training.forward import STOP

aten = torch.ops.aten

_LEFT_TO_RECIPES = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.embedding_dense_backward.default)
_allocating: list[Any] = []  # the tracer at work


@torch.library.custom_op("kopt_training::launch", mutates_args=())
def _launch(tensors: list[torch.Tensor], number: int) -> list[torch.Tensor]:
    """Stands for the launch of that number among the joint graph's."""
    raise NotImplementedError


_launch.register_fake(lambda tensors, number: _allocating[-1].results_of(number))
LAUNCH = torch.ops.kopt_training.launch.default


@dataclass
class Joint:
    source: Graph
    sizes: SizeEnv  # its own
    primals: list[Any]  # what its inputs stand for: free sizes, and the source's placeholders and constants
    module: Any = None
    outputs: int = 0  # of the forward pass
    differentiable: list[int] = field(default_factory=list)  # those that have a cotangent
    launches: list[fx.Node] = field(default_factory=list)
    guards: tuple[Guard, ...] = ()


class _Finished(BaseException):
    """Carries the joint graph out through the compiler's own exception handlers."""


def joint_of(graph: Graph) -> Joint:
    env = graph.sizes.again()
    tensors = [node for node in graph.nodes if node.op == "placeholder" or node.target is torch.tensor]
    joint = Joint(graph, env, [*graph.sizes.free.values(), *tensors])
    tracer = _Tracer(joint)

    def stop(module: fx.GraphModule, _: Any, *, num_fwd_outputs: int, **__: Any) -> None:
        joint.module, joint.outputs = module, num_fwd_outputs
        raise _Finished

    def refuse(*_: Any) -> None:
        raise NotCapturable("none of its results has a gradient")

    with new_fake_mode(env), env.suppress_guards():
        examples = [tracer.like(value(each)).requires_grad_(bool(each.meta.get("trained"))) for each in tensors]
    # With `fallback_random`, masks are drawn as eager draws them.
    with config.patch(fallback_random=True), torch.enable_grad(), env.noting() as guards, tracer.at_work():
        table = {op: each for op, each in select_decomp_table().items() if op not in _LEFT_TO_RECIPES}
        try:
            traced = aot_function(tracer.run, refuse, refuse, stop, table, keep_inference_input_mutations=True)
            traced(*env.free.values(), *examples)
        except _Finished:
            pass
    if joint.outputs != len(nodes_in(graph.output.args)):
        raise NotCapturable("forward changes an input or a weight that needs a gradient")
    joint.guards = tuple(guard for guard in dict.fromkeys(guards) if general_answer(guard) != sympy.true)
    env.narrow(list(joint.guards))
    fixed = (name for name in graph.sizes.free if name not in env.free)
    joint.guards += tuple(sympy.Eq(symbol_of(name), env.sizes[name]) for name in fixed)
    return joint


class _Tracer:
    """Runs kopt's graphs on AOTAutograd's tensors."""

    def __init__(self, joint: Joint) -> None:
        self._joint, self._source = joint, joint.source
        self._sizes: dict[str, Any] = {}

    @contextmanager
    def at_work(self) -> Iterator[None]:
        _allocating.append(self)
        try:
            yield
        finally:
            _allocating.pop()

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        shape, stride = (
            [self._source.sizes.value_at(size, self._joint.sizes.sizes) for size in sizes]
            for sizes in (tensor.shape, tensor.stride())
        )
        return torch.empty_strided(shape, stride, dtype=tensor.dtype, device=tensor.device)

    def results_of(self, number: int) -> list[torch.Tensor]:
        return list(map(self.like, leaves_of(value(self._joint.launches[number]))))

    def run(self, *given: Any) -> list[torch.Tensor]:
        free = list(self._source.sizes.free)
        self._sizes = self._joint.sizes.sizes | dict(zip(free, given, strict=False))
        values = dict(zip(self._joint.primals[len(free) :], given[len(free) :], strict=True))
        self._evaluate(self._source.nodes, values)
        # AOTAutograd would leave a result that shares memory out of its graph.
        outputs = [values[node].clone() for node in nodes_in(self._source.output.args)]
        self._joint.differentiable = [index for index, each in enumerate(outputs) if each.requires_grad]
        return outputs

    def _evaluate(self, nodes: Iterable[fx.Node], values: dict[fx.Node, Any]) -> None:
        def given(item: Any) -> Any:
            if isinstance(item, SYMBOLIC):
                return self._source.sizes.value_at(item, self._sizes)
            return values[item] if isinstance(item, fx.Node) else item

        for node in nodes:
            if node.op != "call_function" or node in values:
                continue
            if isinstance(node.target, Launch):
                if node not in self._joint.launches:
                    self._joint.launches.append(node)
                results = LAUNCH([values[each] for each in nodes_in(node.args)], self._joint.launches.index(node))
                values[node] = results if isinstance(node.target.returns, tuple) else results[0]
                continue
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), given)
            if isinstance(node.target, Derived):
                values[node] = self._function_of(node.target).apply(*args)
            else:
                values[node] = args[0].detach() if node.target is STOP else node.target(*args, **kwargs)

    def _function_of(self, derived: Derived) -> Any:
        nodes, evaluate = derived.graph.nodes, self._evaluate
        turn = nodes.index(derived.cotangents[0])

        class Function(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *tensors: torch.Tensor) -> Any:
                ctx.values = {node: each.detach() for node, each in zip(derived.inputs.values(), tensors, strict=True)}
                evaluate(nodes[:turn], ctx.values)
                return tuple(ctx.values[each].clone() for each in derived.outputs)

            @staticmethod
            def backward(ctx: Any, *cotangents: torch.Tensor) -> Any:
                values = ctx.values | dict(zip(derived.cotangents, cotangents, strict=True))
                evaluate(nodes[turn:], values)
                return tuple(values.get(derived.gradients.get(each)) for each in derived.inputs.values())

        return Function
