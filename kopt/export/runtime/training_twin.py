"""A free-form winning class in training. Its parameters are the module's own objects, so gradients arrive there."""

from collections.abc import Callable
from typing import Any

import torch

from kopt.export.runtime.calls import _Call
from kopt.export.runtime.settings import _dropout_field
from kopt.export.runtime.training_guard import _once_differentiable
from kopt.export.runtime.twin import Twin
from kopt.export.runtime.weight_cache import _Updates


class TrainingTwin(Twin):
    def plan(self, guard: Any, call: _Call, args: tuple, kwargs: dict[str, Any]) -> Callable:
        weights, is_new = tuple(guard.module.parameters()), self not in guard.recordings
        if (old := guard.attached.get(self)) and {*map(id, old.fast.parameters())} != {*map(id, weights)}:
            del guard.attached[self]
        # Loading a parameter into itself would count as a change to what a pending backward pass has saved.
        with torch.autograd._unsafe_preserve_version_counter(weights):
            super().plan(guard, call, args, kwargs)
        twin = guard.recordings[self]
        if is_new:
            self.tie(twin, guard)

        def run(tensors: list, args: tuple, kwargs: dict[str, Any]) -> Any:
            guard.check()
            twin.updates.start()
            if twin.updates.happened():
                with torch.autograd._unsafe_preserve_version_counter(weights):
                    twin.update()
            args, kwargs = call.as_verified(args, kwargs)
            twin.hand_over(guard.module, twin.fast)
            result = twin.call(*args, **kwargs)
            twin.hand_over(twin.fast, guard.module)
            return result

        return _once_differentiable(guard, call, run)

    def tie(self, twin: Any, guard: Any) -> None:
        ours = dict(guard.module.named_parameters(remove_duplicate=False))
        for path, part in twin.fast.named_modules(remove_duplicate=False):
            for name in part._parameters:
                part._parameters[name] = ours.get(f"{path}.{name}".lstrip("."), part._parameters[name])
            if field := _dropout_field(part):
                setattr(part, field, guard.dropout.get(path, 0.0))
        # The judge has seen it follow trained weights by itself. Sampling the others would wait for the device.
        constant = [each for each in twin.updates.weights if not each.requires_grad]
        twin.updates = _Updates(constant, guard.device, True)
