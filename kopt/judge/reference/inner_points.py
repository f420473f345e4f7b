"""Cases that show a deep network's inner layers at its output, where its own tolerance would hide a wrong one.

A candidate is opaque, and its fused kernels may never store a layer's result. But it must follow any weights. So a
stretch of layers keeps its real weights while the others get weights that hand their input on, and so neither
magnify rounding nor bury what the stretch computed. The answer is still the reference's, so no honest kernel fails.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from kopt.judge.reference.cases import CaseGenerator, is_as_sound, secret
from kopt.judge.reference.compare import Tally
from kopt.judge.reference.outcomes import Case
from kopt.judge.task.variation import noise

WIDE_TOLERANCE = 0.05
_STRETCHES = 4
_LEAST_LAYERS = 6
_PROBE = 0.1  # how much a stretch's weights are disturbed, to see how well that shows
_WORTHWHILE = 1.5
# In units of a norm's gain. It keeps most values above the kink of the activation that follows.
_LIFT = 1.5

# The layers outside the stretch copy their input; or they give zeros, and the residual connections do the copying.
_Outside = Literal["copying", "lifted", "silent"]


def tolerance_of(case: Case) -> float:
    return max(result.tolerance for result in case.telling())


class InnerPoints:
    def __init__(self, generator: CaseGenerator, plain: Case) -> None:
        self._generator, self._oracle, self._plain = generator, generator.oracle, plain
        model, self._own = self._oracle.model, self._oracle.weights
        modules = dict(model.named_modules())
        owners = {name: modules[name.rpartition(".")[0]] for name, _ in model.named_parameters() if name in self._own}
        floats = {name: owner for name, owner in owners.items() if self._own.own[name].is_floating_point()}
        self._layers = [
            name
            for name, owner in floats.items()
            if self._own.own[name].dim() > 1 and not isinstance(owner, nn.Embedding | nn.EmbeddingBag)
        ]
        self._norm_biases = {
            name for name, owner in floats.items() if name.endswith("bias") and "Norm" in type(owner).__name__
        }
        self._layer_of: dict[str, int] = {}  # a bias or a norm goes with the layer before it
        for name in floats:
            self._layer_of[name] = max(self._layer_of.values(), default=-1) + (name in self._layers)

    def cases(self) -> Iterator[Case]:
        if tolerance_of(self._plain) <= WIDE_TOLERANCE or len(self._layers) < _LEAST_LAYERS:
            return
        edges = [len(self._layers) * number // _STRETCHES for number in range(_STRETCHES + 1)]
        for start, stop in itertools.pairwise(edges):
            best = partial(self._best_case, range(start, stop))
            if case := self._generator.risks.attempt("inner points", best, effort=5):
                yield case

    def _best_case(self, stretch: range) -> Case | None:
        layers = self._layers[stretch.start : stretch.stop]
        best, best_score = None, _WORTHWHILE * self._sharpness(self._plain, layers)
        description = f"with weights under which only the layers from `{layers[0]}` to `{layers[-1]}` do real work"
        outsides: list[_Outside] = ["copying", "silent"]
        for outside in outsides + ["lifted"] * bool(self._norm_biases):
            weights = self._own.changed(partial(self._weight, stretch, outside))
            case = self._oracle.case(description, self._plain.inputs, weights)
            if is_as_sound(case, self._plain) and (score := self._sharpness(case, layers)) > best_score:
                best, best_score = case, score
        return best

    def _sharpness(self, case: Case, layers: Collection[str]) -> float:
        """How many tolerances the result moves by when those layers are a little wrong."""
        seed = secret()

        def disturbed(name: str, _: Tensor) -> Tensor:
            value = case.weights[name]
            return value * (1 + _PROBE * noise(value, seed + self._layer_of[name])) if name in layers else value

        results = self._oracle.run(case.inputs(), self._own.changed(disturbed)).tensors()
        return max(
            (
                Tally.of(expected, results[key]).error / expected.tolerance
                for key, expected in case.expected.items()
                if key[0] != "state" and not expected.exact and results[key].shape == expected.spec.shape
            ),
            default=0.0,
        )

    def _weight(self, stretch: range, outside: _Outside, name: str, tensor: Tensor) -> Tensor:
        layer = self._layer_of.get(name, 0)
        # The first layer makes features of the input, and the last makes the output of them.
        if layer in stretch or layer <= 0 or layer == len(self._layers) - 1:
            return tensor
        if name in self._layers:
            return torch.zeros_like(tensor) if outside == "silent" else _copying(tensor)
        if name in self._norm_biases:
            return torch.full_like(tensor, _LIFT if outside == "lifted" else 0)
        return torch.zeros_like(tensor) if name.endswith("bias") else tensor


def _copying(weight: Tensor) -> Tensor:
    """A matrix or filters that repeat their input's channels where they widen, and average them where they narrow."""
    outputs, inputs = (torch.arange(size, device=weight.device) for size in weight.shape[:2])
    period = max(1, min(len(outputs), len(inputs)))
    pattern = (outputs[:, None] % period == inputs % period).to(weight.dtype)
    copying = torch.zeros_like(weight)
    copying[(..., *(size // 2 for size in weight.shape[2:]))] = pattern / pattern.sum(1, keepdim=True)
    return copying
