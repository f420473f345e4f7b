"""Chooses, call by call, between the variants that were verified and the original."""

import collections
import inspect
import operator
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kopt.export.runtime.calls import _Call, _is_plain, _matcher, _recogniser, _Unverified


class Verified(NamedTuple):
    device: str  # "cpu" or "cuda"
    inputs: dict[str, Any]  # by path, a tensor's (dtype, shape, stride) or a plain value's repr
    arch: str = ""  # of a GPU
    ranges: Any = None
    call: Any = _Call  # what takes the arguments apart
    around: tuple = ()  # further steps: each takes the guard, the call and `run`, and returns another `run`
    writes: Any = ()  # the inputs and the module's tensors that a call changes in place
    modes: Any = None  # each lists the submodules that are in the other mode; the one that was timed is first
    settings: str = ""  # the names that `forward` reaches, each with a digest of what is there
    reader: Any = None  # what follows those names
    varying: Any = ()  # the attributes that calls themselves set, with the layouts that tensors there had


class _Changed(Exception):
    """The module is not as it was when the plan was made."""


class _Plan(NamedTuple):
    """How to serve the calls that look like one that was checked in full."""

    recognisers: list[Callable]
    gpu: int | None
    match: Any
    run: Any
    refusal: Any = ()


class _Guard:
    """A variant's `plan(guard, call, args, kwargs)` gives `run(tensors, args, kwargs)`, or None for another's call."""

    def __init__(self, name: str, original: Callable, variants: Any, verified: Verified) -> None:
        self.name, self.original, self.variants, self.verified = name, original, variants, verified
        self.signature, self.planning = inspect.signature(original), threading.RLock()
        self.plans: dict[tuple | None, _Plan] = {}  # the one that served the latest call is also under None
        self.state: dict[str, torch.Tensor] = {}
        self.fast_calls, self.reasons = 0, collections.Counter[str]()  # the latter of calls that ran the original

    def run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        plan = self.plans.get(None)
        tensors = plan and plan.match(args, kwargs)
        refusal: tuple = ("settings", "it changes while it runs")
        for attempt in 0, 1, 2:
            try:
                if attempt or not (plan and tensors and (plan.gpu is None or plan.gpu == torch._C._cuda_getDevice())):
                    plan, tensors = self.find_plan(args, kwargs, afresh=attempt > 0)
                if plan.refusal:
                    refusal = plan.refusal
                    break
                for tensor in tensors:
                    if tensor.data_ptr() % 16:
                        raise _Unverified("alignment", "an input is not aligned to 16 bytes; pass a clone of it")
                result = plan.run(tensors, args, kwargs)
                self.fast_calls += 1
                return result
            except _Changed:
                pass
            except _Unverified as cause:
                refusal = cause.args
                break
        return self.fall_back(refusal[0], refusal[1], args, kwargs)

    def find_plan(self, args: tuple, kwargs: dict[str, Any], afresh: bool) -> tuple[_Plan, list[torch.Tensor]]:
        key, tensors = self.verified.call.outline(args, kwargs)
        plans = self.plans  # another thread may replace them, and a plan must not outlive its table
        if afresh or not (
            (plan := plans.get(key))
            and all(map(operator.call, plan.recognisers, tensors))
            and (plan.gpu is None or plan.gpu == torch._C._cuda_getDevice())
        ):
            with self.planning:
                self.plans = self.plans if len(self.plans) < 4096 else {}
                plan = self.plans[key] = self.make_plan(args, kwargs, tensors)
                plans = self.plans
        if plan.match:
            plans[None] = plan
        return plan, tensors

    def fall_back(self, reason: str, advice: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.count(reason, advice)
        return self.original(*args, **kwargs)

    def count(self, reason: str, advice: str) -> None:
        self.reasons[reason] += 1
        if self.reasons[reason] == 1 and advice and self.name:
            warnings.warn(f"{self.name} runs its original code, not kopt's fast path, because {advice}.", stacklevel=2)

    def make_plan(self, args: tuple, kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> _Plan:
        if torch._C._is_any_autocast_enabled():
            raise _Unverified("autocast", "autocast is on; call it outside torch.autocast")
        if torch._C._is_tracing() or torch.autograd.forward_ad._current_level >= 0 or not all(map(_is_plain, tensors)):
            raise _Unverified("tracing", "it is being traced or transformed, or its inputs are no plain tensors")
        self.check_gradients(tensors)
        for tensor in tensors:
            self.check_device(tensor.device, "its inputs")
        gpu = torch.cuda.current_device() if tensors and tensors[0].is_cuda else None
        looks = [*map(_recogniser, tensors)], gpu, _matcher(args, kwargs)
        try:
            call = self.verified.call(self.signature, self.verified.inputs, self.verified.ranges, args, kwargs)
        except _Unverified as cause:
            return _Plan(*looks, None, cause.args)
        self.check_original()
        run = next(filter(None, (variant.plan(self, call, args, kwargs) for variant in self.variants)), None)
        if run is None:
            raise _Unverified("shape", "no kernel covers this call; run kopt on it")
        if run is self.original:  # it is the fastest at these sizes
            return _Plan(*looks, None, ("baseline", ""))
        for step in self.verified.around:
            run = step(self, call, run)
        call.leaves.clear()  # the caller's tensors must not be kept alive
        return _Plan(*looks, run)

    def check_gradients(self, tensors: Any) -> None:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise _Unverified("gradients", "the call needs gradients; call it under torch.no_grad()")

    def check_device(self, device: torch.device, what: str) -> None:
        kind, arch = self.verified.device, self.verified.arch.rstrip("af")
        if device.type != kind or (kind == "cuda" and device.index != torch.cuda.current_device()):
            raise _Unverified("device", f"{what} are on {device}, and not on the current {kind} device")
        if arch and arch != (found := "sm_{}{}".format(*torch.cuda.get_device_capability(device))):
            raise _Unverified("device", f"this GPU is {found}, not {arch}; run kopt on this GPU")

    def check_original(self) -> None:
        """Raises `_Unverified` unless it still computes what was verified."""
