"""Makes inputs at any sizes in the ranges from an example's, keeping what masks, indices and positions mean."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from kopt.export.runtime.flatten import arguments_by_path, flatten, unflatten
from kopt.judge.task.values import Inputs, span
from kopt.judge.task.variation import is_integral
from kopt.records import Size, Sizes, TensorSpec, Workload, size_at


def resized(workload: Workload, examples: Sequence[tuple[Sizes, Inputs]], sizes: Sizes) -> Inputs:
    """The values come from the smallest example that is large enough, or else from the one that comes closest."""

    def distance(index: int) -> tuple[int, int]:
        gaps = [examples[index][0][name] - size for name, size in sizes.items()]
        return -sum(gap for gap in gaps if gap < 0), sum(gaps)

    old_sizes, source = examples[min(range(len(examples)), key=distance)]
    leaves = [(at, arguments_by_path(*inputs.arguments())) for at, inputs in examples]
    varying = list(dict.fromkeys(size for spec in workload.inputs for size in spec.shape if isinstance(size, str)))
    specs = {spec.path: spec for spec in workload.inputs}
    arguments = source.arguments()
    made: dict[int, Tensor] = {}  # one tensor passed twice stays one
    new = []
    for path, leaf in arguments_by_path(*arguments).items():
        if specs[path].follows is not None:
            leaf = size_at(str(specs[path].follows), sizes)
        elif isinstance(leaf, Tensor):
            if id(leaf) not in made:
                spec = specs[path].at(sizes)
                values = _resampled(leaf, spec)
                if is_integral(leaf) and not leaf.is_meta and values.numel():
                    seen = [(at, by_path[path]) for at, by_path in leaves if by_path[path].numel()]
                    values = _following(values, seen, varying, old_sizes, sizes)
                made[id(leaf)] = _laid_out(values, spec)
            leaf = made[id(leaf)]
        new.append(leaf)
    return Inputs.of(unflatten(new, flatten(arguments)[1]))


def _resampled(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """Evenly spread elements, the first and last among them: padding stays at its end, and a triangle a triangle."""
    if tensor.numel() == 0:
        return tensor.new_ones(spec.shape)
    for axis, (old, new) in enumerate(zip(tensor.shape, map(int, spec.shape), strict=True)):
        if old != new:
            places = torch.arange(new, device=tensor.device) * (old - 1) // max(new - 1, 1)
            tensor = tensor.index_select(axis, places)
    return tensor


def _following(
    values: Tensor, seen: Sequence[tuple[Sizes, Tensor]], varying: Sequence[str], old: Sizes, new: Sizes
) -> Tensor:
    """Positions go on counting, and indices or lengths that one of the sizes bounds are scaled with it."""
    if not seen:
        return values
    if any(tensor.dim() and tensor.shape[-1] > 1 for _, tensor in seen) and all(_counts(tensor) for _, tensor in seen):
        starts: list[Size] = [int(seen[0][1].min()), *varying]
        for start in starts:
            if all(int(tensor.min()) == int(tensor[..., 0].max()) == size_at(start, at) for at, tensor in seen):
                counting = torch.arange(values.shape[-1], device=values.device) + size_at(start, new)
                return counting.expand(values.shape).to(values.dtype)
    highest = [(at, int(tensor.max())) for at, tensor in seen]
    if len({top for _, top in highest}) == 1 and highest[0][1] <= 1:
        return values  # a mask
    bounds = [size for size in varying if all(top <= size_at(size, at) for at, top in highest)]
    if not bounds:
        return values
    bound = min(bounds, key=lambda size: sum(size_at(size, at) for at, _ in highest))
    are_lengths = any(top == size_at(bound, at) for at, top in highest)
    before, after = (size_at(bound, at) - (not are_lengths) for at in (old, new))
    if after > before and any(top < size_at(bound, at) - 1 for at, top in highest):
        return values  # they still fit, and may be tokens that were small by chance
    scaled = (values.long() * after + before - 1) // max(before, 1)  # rounded up, so that no length becomes zero
    return torch.where(values > 0, scaled.to(values.dtype), values)


def _counts(tensor: Tensor) -> bool:
    return tensor.dim() > 0 and bool((tensor.diff() == 1).all())


def _laid_out(values: Tensor, spec: TensorSpec) -> Tensor:
    distinct = values[tuple(slice(None) if step else slice(1) for step in spec.stride)]
    memory = torch.empty_strided(distinct.shape, spec.stride, dtype=values.dtype, device=values.device)
    span(memory).zero_()  # the gaps
    return memory.copy_(distinct).as_strided(spec.shape, spec.stride)
