"""Shape inference on fake tensors. Each distinct call is inferred once, so that repeated layers cost little."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.utils._python_dispatch import TorchDispatchMode

from kopt.records import Sizes
from kopt.synth.graph.domain import Guard
from kopt.synth.graph.sizes import SYMBOLIC, Size, SizeEnv, depends_on_data, expression_of

aten = torch.ops.aten

MATMULS = (aten.linear, aten.matmul, aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
CONVOLUTIONS = (
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution),
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
)
ATTENTIONS = (
    *(aten.scaled_dot_product_attention, aten._scaled_dot_product_flash_attention_for_cpu),
    *(aten._scaled_dot_product_cudnn_attention, aten._scaled_dot_product_flash_attention),
    aten._scaled_dot_product_efficient_attention,
)
RECURRENT = (aten.gru.input, aten.lstm.input, aten.rnn_tanh.input, aten.rnn_relu.input)
_ENOUGH = 2**48  # elements, for any tensor
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_INFERRED: weakref.WeakKeyDictionary[FakeTensorMode, dict[Hashable, tuple[Any, list[Guard]]]]
_INFERRED = weakref.WeakKeyDictionary()


def infer(target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The result of a call in the active fake mode, with the strides that the real device would give.

    An operator asks much about its sizes only to pick a layout or a library. Just the guards without which its result
    would have another shape, or be an error, are passed on.
    """
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    env: SizeEnv = fake_mode.shape_env
    if not isinstance(target, torch._ops.OpOverload):
        with env.noting():
            return target(*args, **kwargs)
    tensors: list[torch.Tensor] = []
    key = (target, _frozen(args, tensors), _frozen(sorted(kwargs.items()), tensors))
    is_repeatable = not target._schema.is_mutable and all(map(_is_plain, tensors))
    is_repeatable = is_repeatable and not any(map(depends_on_data, sizes_in([tensors, args])))
    known = _INFERRED.setdefault(fake_mode, {})
    if is_repeatable and key in known:
        pattern, guards = known[key]
        result = _map(pattern, lambda each: each.like(tensors, fake_mode) if isinstance(each, _Result) else each)
    else:
        drawn = len(env.pending_fresh_unbacked_symbols)
        with env.noting(strictly=True) as asked:
            result = _run(target, args, kwargs)
        guards = [guard for guard in dict.fromkeys(asked) if _matters(guard, env, target, (args, kwargs), result)]
        if is_repeatable and drawn == len(env.pending_fresh_unbacked_symbols) and _is_reproducible(result, tensors):
            known[key] = _map(result, lambda each: _Result.of(each, tensors) if torch.is_tensor(each) else each), guards
    for guard in guards:
        env.require(guard)
    return result


def inner_operators(target: Any, args: Any, kwargs: Any) -> list[Any]:
    """Those that a composite operator calls."""
    if target in RECURRENT or not torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), _COMPOSITE):
        return []
    env = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE).shape_env
    expansion = _ExpandComposites()
    # Without autocast's casts it may fail, but not before it has called an operator that would have been cast.
    with env.noting(), env.ignore_fresh_unbacked_symbols(), suppress(RuntimeError):
        _run(target, args, kwargs, expansion)
    return expansion.met[1:]


def is_onednn_call(node: Any) -> bool:
    return getattr(node.target, "namespace", "") == "mkldnn"


def leaves_of(item: Any) -> list[Any]:
    """Of a call's arguments or its result."""
    if isinstance(item, list | tuple | dict):
        return [leaf for part in (item.values() if isinstance(item, dict) else item) for leaf in leaves_of(part)]
    return [item]


def sizes_in(item: Any) -> list[Size]:
    """The symbolic leaves, and the shapes of the tensors."""
    found = [leaf.shape if isinstance(leaf, torch.Tensor) else (leaf,) for leaf in leaves_of(item)]
    return [size for sizes in found for size in sizes if isinstance(size, SYMBOLIC)]


def _is_symbolic(item: Any) -> bool:
    """A slice such as `x[:, -1:]` has a fixed shape, and yet free strides."""
    return any(getattr(leaf, "_has_symbolic_sizes_strides", isinstance(leaf, SYMBOLIC)) for leaf in leaves_of(item))


def layout_key(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are laid out alike at every size."""
    sizes = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return tensor.dtype, tensor.device, *map(expression_of, sizes)


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


@dataclass(frozen=True)
class _Result:
    """How to make a tensor that a call returned again, for other arguments of the same layouts."""

    model: torch.Tensor
    same_as: int | None  # the position of the argument that it is
    view_of: int | None

    @classmethod
    def of(cls, result: torch.Tensor, arguments: list[torch.Tensor]) -> _Result:
        same = (at for at, each in enumerate(arguments) if each is result)
        shared = (at for at, each in enumerate(arguments) if storage_of(each) == storage_of(result))
        return cls(_laid_out_as(result, None, result.fake_mode), next(same, None), next(shared, None))

    def like(self, arguments: list[torch.Tensor], fake_mode: FakeTensorMode) -> torch.Tensor:
        if self.same_as is not None:
            return arguments[self.same_as]
        return _laid_out_as(self.model, None if self.view_of is None else arguments[self.view_of], fake_mode)


def _laid_out_as(model: torch.Tensor, base: torch.Tensor | None, fake_mode: FakeTensorMode) -> torch.Tensor:
    """Without working out the memory that it needs, which is slow with free sizes."""
    # A view is an inference tensor only if its base is.
    with torch.inference_mode(torch.is_inference_mode_enabled() if base is None else base.is_inference()):
        with torch._C._DisableTorchDispatch(), in_kernel_invocation_manager(fake_mode), fake_mode.shape_env.noting():
            memory = torch.empty(_ENOUGH, dtype=model.dtype, device="meta")
            if base is not None:
                memory.set_(base.untyped_storage(), 0, (0,), (1,))
            tensor = memory.as_strided(model.shape, model.stride(), model.storage_offset())
        return FakeTensor(fake_mode, tensor, model.device)


def _frozen(item: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(item, torch.Tensor):
        tensors.append(item)
        return layout_key(item), next(at for at, each in enumerate(tensors) if storage_of(each) == storage_of(item))
    if isinstance(item, list | tuple):
        return tuple([_frozen(each, tensors) for each in item])
    return type(item), expression_of(item)


def _is_plain(tensor: Any) -> bool:
    """Whether its layout is all that there is to know. PyTorch tracks the values of some small fake tensors."""
    return isinstance(tensor, FakeTensor) and tensor.constant is None and not tensor.is_conj() and not tensor.is_neg()


def _is_reproducible(result: Any, arguments: list[torch.Tensor]) -> bool:
    tensors = [each for each in leaves_of(result) if torch.is_tensor(each)]
    given = set(map(storage_of, arguments))
    fresh = [storage_of(each) for each in tensors if storage_of(each) not in given]
    return bool(tensors) and all(map(_is_plain, tensors)) and len(fresh) == len(set(fresh))


def _map(item: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)([_map(each, change) for each in item])
    return change(item)


def _matters(guard: Guard, env: SizeEnv, target: Any, call: Any, result: Any) -> bool:
    """Tries the call with plain numbers, at sizes where the guard fails."""
    if any(map(depends_on_data, sizes_in(result))):
        return False  # such a call stays with PyTorch, and nothing is planned from its result's size

    def shapes(item: Any, at: Sizes) -> list[list[int]]:
        return [[env.value_at(size, at) for size in each.shape] for each in leaves_of(item) if torch.is_tensor(each)]

    for at in env.domain.counterexamples(guard, env.example):
        try:
            fixed = _run(target, *fx.node.map_aggregate(call, lambda each, at=at: _fixed(each, env, at)))
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return True
        if shapes(fixed, at) != shapes(result, at):
            return True
    return False


def _fixed(item: Any, env: SizeEnv, at: Sizes) -> Any:
    if isinstance(item, SYMBOLIC):
        return env.value_at(item, at)
    if not isinstance(item, FakeTensor):
        return item
    shape, stride = ([env.value_at(size, at) for size in sizes] for sizes in (item.shape, item.stride()))
    return torch.empty_strided(shape, stride, dtype=item.dtype, device=item.device)


def _run(target: Any, args: Any, kwargs: Any, expansion: _ExpandComposites | None = None) -> Any:
    if target in RECURRENT:
        return _recurrent(*args, **kwargs)
    if target is aten._grouped_mm.default and args[0].dtype != torch.bfloat16:  # the only type that its meta takes
        return _run(target, [*(each.bfloat16() for each in args[:2]), *args[2:]], kwargs).to(args[0].dtype)
    # Many operators take free sizes only in their Python versions.
    with (
        torch.inference_mode() if target._schema.is_mutable else torch.no_grad(),
        enable_python_dispatcher() if _is_symbolic((args, kwargs)) else nullcontext(),
        expansion or _ExpandComposites(),
    ):
        return target(*args, **kwargs)


class _ExpandComposites(TorchDispatchMode):
    """Left whole, a composite operator runs on the meta device, which knows nothing of the real one's layouts."""

    def __init__(self) -> None:
        super().__init__()
        self.met: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "aten":
            self.met.append(func)
        if func.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:
                if func is aten.scaled_dot_product_attention.default or _is_symbolic((args, kwargs)):
                    return func.decompose(*args, **kwargs)
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        return func(*args, **kwargs)


def _recurrent(
    sequence: torch.Tensor,
    state: Any,
    weights: Any,
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...]:
    """PyTorch's own inference walks through every step of every layer."""
    states = list(state) if isinstance(state, list | tuple) else [state]
    steps_first = sequence.transpose(0, 1) if batch_first else sequence
    output = sequence.new_empty((*steps_first.shape[:2], states[0].shape[-1] * (2 if bidirectional else 1)))
    return output.transpose(0, 1) if batch_first else output, *(each.new_empty(each.shape) for each in states)
