"""Where a task's inputs come from, and how they are drawn afresh at any sizes in its ranges."""

from __future__ import annotations

import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from types import ModuleType
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from kopt.errors import InputError
from kopt.export.runtime.flatten import flatten, unflatten
from kopt.judge.task import ranges, recorded
from kopt.judge.task.placement import Seeded, build_on
from kopt.judge.task.resizing import resized
from kopt.judge.task.values import Arguments, Inputs, checksum, dtype_of, require_dense
from kopt.judge.task.variation import draw_like
from kopt.records import Point, Range, Sizes, Task, TensorSpec, Workload
from kopt.source.inputs import parse_inputs

_META = torch.device("meta")
_FITTING_CALLS = 5


class _DeclaredPoint(msgspec.Struct, forbid_unknown_fields=True):
    sizes: Sizes
    weight: Annotated[float, msgspec.Meta(gt=0)] = 1.0


class _Declared(msgspec.Struct, forbid_unknown_fields=True):
    """What `get_workload()` returns."""

    ranges: dict[Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z_]\w*$")], tuple[int, int]]
    points: Annotated[list[_DeclaredPoint], msgspec.Meta(min_length=1)]
    shapes: dict[str, list[int | str] | int | str] = {}


class Examples:
    def __init__(
        self, task: Task, module: ModuleType, device: torch.device, blamed: Callable[[str], AbstractContextManager]
    ) -> None:
        self._task, self._module, self._device, self._blamed = task, module, device, blamed
        self.spares_memory = True  # a task that keeps the inputs that it first made must never make them empty
        self.seeds_calls = False  # for an operator that draws random numbers: both sides then draw the same
        self._is_declared = task.inputs is None and hasattr(module, "get_workload")
        self._is_fresh: dict[bool, bool] = {}  # whether the seed changes the values: of examples, and of the others
        self._fixed: list[Inputs] | None = None

    @property
    def workload(self) -> Workload:
        return self._survey[0]

    @functools.cached_property
    def _survey(self) -> tuple[Workload, list[Sizes]]:
        """The workload, and the sizes of each example."""
        if self._is_declared:
            workload = self._declared()
            has_examples = hasattr(self._module, "get_input_sets")
            return workload, [point.sizes for point in workload.points] if has_examples else []
        found = ranges.infer([inputs.specs() for inputs in self._cheaply(lambda device: self._examples(0, device))])
        return ranges.with_any_seed(*found, self._seed_paths()) if self._task.kind == "operator" else found

    def _seed_paths(self) -> list[str]:
        """The arguments of an operator that are seeds, by their names. No two of its real calls have the same."""
        try:
            names = list(inspect.signature(self._function(str(self._task.entry))).parameters)
        except (ValueError, TypeError):
            return []
        seeds = [(index, name) for index, name in enumerate(names) if "seed" in name.lower().split("_")]
        return [path for index, name in seeds for path in (f"args[{index}]", f"kwargs[{name!r}]")]

    def _cheaply(self, make: Callable[[torch.device], Any]) -> Any:
        """With no memory spent, where the task's code allows."""
        if self.spares_memory:
            with suppress(InputError):
                return make(_META)
        return make(self._device)

    def without_values(self, sizes: Sizes | None = None) -> Inputs:
        """Tensors of the right layouts, on whichever device is cheapest."""
        inputs: Inputs = self._cheaply(lambda device: self._own(0, self._or_main(sizes), device))
        return inputs

    def draw(self, seed: int, sizes: Sizes | None = None) -> Inputs:
        """Inputs on the device, whose values differ from seed to seed."""
        self.spares_memory = False
        sizes = self._or_main(sizes)
        is_example = sizes in self._survey[1]
        if is_example not in self._is_fresh:
            self._is_fresh[is_example] = self._differ(seed, sizes) and (is_example or self._is_declared)
            if is_example and not self._is_fresh[is_example]:
                self._fixed = self._examples(0, self._device)
        inputs = self._own(seed, sizes, self._device)
        fresh = inputs if self._is_fresh[is_example] else inputs.holding(draw_like(inputs.tensors, seed))
        return self.seeded(fresh, seed)

    def seeded(self, inputs: Inputs, seed: int) -> Inputs:
        return Inputs.of(Seeded(seed, inputs.arguments())) if self.seeds_calls else inputs  # type: ignore[arg-type]

    def _or_main(self, sizes: Sizes | None) -> Sizes:
        return self.workload.main_sizes if sizes is None else sizes

    def _differ(self, seed: int, sizes: Sizes) -> bool:
        def sums(seed: int) -> list[int]:
            return [int(checksum(tensor)) for tensor in self._own(seed, sizes, self._device).tensors]

        return sums(seed) != sums(seed + 1)

    def _own(self, seed: int, sizes: Sizes, device: torch.device) -> Inputs:
        workload, places = self._survey
        if self._is_declared and sizes not in places:
            return self._declared_inputs(seed, sizes, device)
        examples = self._fixed or self._examples(seed, device)
        if workload.ranges and not self._lie_at(examples, places):
            examples = self._examples(0, device)  # their very shapes are random, and the workload is this seed's
            if not self._lie_at(examples, places):
                raise InputError(f"{self._task.path}: get_input_sets() must return one set of inputs for each point")
        if sizes in places:
            alike = [inputs for inputs, at in zip(examples, places, strict=True) if at == sizes]
            return alike[seed % len(alike)]
        return resized(workload, list(zip(places, examples, strict=True)), sizes)

    def _lie_at(self, examples: Sequence[Inputs], places: Sequence[Sizes]) -> bool:
        def outline(specs: Sequence[TensorSpec]) -> dict[str, Any]:
            return {spec.path: spec.value if ranges.is_integer(spec) else spec.shape for spec in specs}

        return [outline(inputs.specs()) for inputs in examples] == [
            outline(self.workload.inputs_at(at)) for at in places
        ]

    def _examples(self, seed: int, device: torch.device) -> list[Inputs]:
        return self._made(seed, device, lambda: self._calls(device))

    def _made(self, seed: int, device: torch.device, calls: Callable[[], list[Arguments]]) -> list[Inputs]:
        with self._blamed("cannot make its inputs"):
            every = build_on(device, seed, calls)
            made = [Inputs.of(self._naming_the_device(each) if device == _META else each) for each in every]
        for inputs in made:
            for tensor in inputs.tensors:
                require_dense(tensor, f"{self._task.path}: an input")
        return [inputs.holding([tensor.to(device) for tensor in inputs.tensors]) for inputs in made]

    def _naming_the_device(self, arguments: Arguments) -> Arguments:
        """A cache notes where its tensors are, and must not say that they are nowhere."""
        leaves, structure = flatten(arguments)
        named = [self._device if isinstance(leaf, torch.device) and leaf == _META else leaf for leaf in leaves]
        rebuilt: Arguments = unflatten(named, structure)
        return rebuilt

    def _calls(self, device: torch.device) -> list[Arguments]:
        task, module = self._task, self._module
        if task.inputs is not None:
            parsed = map(parse_inputs, [task.inputs] if isinstance(task.inputs, str) else task.inputs)
            return [(tuple(map(_made, args)), {k: _made(v) for k, v in kwargs.items()}) for args, kwargs in parsed]
        if hasattr(module, "get_input_sets"):
            sets = module.get_input_sets()
            if not isinstance(sets, list | tuple | Iterator) or not (sets := list(sets)):
                raise InputError(f"{task.path}: get_input_sets() must return a list of what get_inputs() returns")
            named = getattr(module, "get_input_kwarg_sets", lambda: [self._keywords() for _ in sets])()
            return [as_arguments(values, kwargs) for values, kwargs in zip(sets, named, strict=True)]
        if hasattr(module, "get_inputs") or not task.calls:
            values = self._function("get_inputs")()
            if values is None:
                raise InputError(f"{task.path}: get_inputs() returns None; it must return the list of inputs")
            return [as_arguments(values, self._keywords())]
        return [inputs.arguments() for inputs in recorded.examples(task.calls, device)]

    def _keywords(self) -> dict[str, Any]:
        return dict(getattr(self._module, "get_input_kwargs", dict)())

    def _function(self, name: str) -> Callable[..., Any]:
        if not callable(found := getattr(self._module, name, None)):
            raise InputError(f"{self._task.path} does not define `{name}`")
        return found

    def _declared_inputs(self, seed: int, sizes: Sizes, device: torch.device) -> Inputs:
        make = self._function("get_inputs_at")
        return self._made(seed, device, lambda: [as_arguments(make(**sizes), self._keywords())])[0]

    def _declared(self) -> Workload:
        with self._blamed("declares no valid workload"):
            declared = msgspec.convert(self._function("get_workload")(), _Declared)
            bounds = tuple(Range(name, *ends) for name, ends in declared.ranges.items())
            for point in declared.points:
                inside = [each.low <= point.sizes.get(each.name, each.low - 1) <= each.high for each in bounds]
                if not all(inside) or len(point.sizes) != len(bounds):
                    raise ValueError(f"the point {point.sizes} does not lie in the ranges {declared.ranges}")
            chance = random.Random(0)
            places = [point.sizes for point in declared.points]
            for _ in range(_FITTING_CALLS):  # small, in case they need real memory
                places.append({each.name: chance.randint(each.low, min(each.high, each.low + 50)) for each in bounds})
            for each in bounds:  # the draws may all be alike in a short range
                other = each.low if places[-1][each.name] > each.low else min(each.high, each.low + 1)
                places.append(places[-1] | {each.name: other})
            calls = [self._cheaply(functools.partial(self._declared_inputs, 0, at)).specs() for at in places]
            inputs = ranges.fit(calls, places, declared.shapes)
        points = [Point(point.sizes, point.weight) for point in declared.points]
        return ranges.with_points(Workload(inputs, bounds), points)


def as_arguments(values: Any, kwargs: dict[str, Any]) -> Arguments:
    if isinstance(values, Mapping):
        return (), {**values, **kwargs}
    if values is None:
        return (), kwargs
    return (tuple(values) if isinstance(values, list | tuple | Iterator) else (values,)), kwargs


def _made(value: Any) -> Any:
    if not isinstance(value, TensorSpec):
        return value
    dtype = dtype_of(value)
    if dtype.is_floating_point:
        return torch.randn(value.shape, dtype=dtype)
    # Integers may be indices into something whose size is unknown, so they stay small.
    tensor: Tensor = torch.randint(0, 2 if dtype == torch.bool else 8, value.shape)
    return tensor.to(dtype)
