"""Chooses, call by call, between the variants that were verified and the original."""

import collections
import inspect
import operator
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kopt.export.runtime.calls import _Call, _is_plain, _outline_call, _recogniser, _Unverified
from kopt.export.runtime.flatten import flatten, paths_of, unflatten

_MOST_PLANS = 4096


class Verified(NamedTuple):
    device: str  # "cpu" or "cuda"
    inputs: dict[str, Any]  # by path, a tensor's (dtype, shape, stride) or a plain value's repr
    arch: str = ""  # of a GPU
    ranges: Any = None
    same: dict[str, str] | None = None  # inputs that are the very tensor that another input is
    writes: Any = ()
    contiguous: tuple[str, ...] = ()  # the outputs that the original returns contiguous
    around: Callable | None = None  # wraps the fast path in the precision that it was timed with
    # Of a module. Each mode lists the submodules that are in the other one, and the timed mode is first.
    modes: dict[str, tuple[str, ...]] | None = None
    random_modes: tuple[str, ...] = ()  # those in which the original may call a dropout function
    settings: dict[str, str] | None = None  # digests of all that `forward` can reach, by name
    libraries: tuple[str, ...] = ()  # the installed packages among that
    varying: Any = ()  # the attributes that calls themselves set, and the layouts that tensors among them had


class _Changed(Exception):
    """The module is not as it was when the plan was made."""


class _Plan:
    """How to serve the calls that look like one that was checked in full."""

    def __init__(self, structure: Any, tensors: list[torch.Tensor], on_gpu: bool) -> None:
        self.structure, self.recognisers = structure, [*map(_recogniser, tensors)]
        self.gpu = torch.cuda.current_device() if on_gpu else None
        self.addresses: list[int] | None = None
        self.refusal: tuple = ()

    def serve(self, run: Callable, verified: Verified, call: _Call, state: dict[str, torch.Tensor]) -> None:
        self.run = verified.around(run) if verified.around else run
        self.places, self.same = call.places, verified.same or {}
        self.distinct = [place for path, place in call.places.items() if path not in self.same]
        distinct = {path: call.leaves[path] for path in call.places if path not in self.same}
        self.check_overlap = verified.writes and verified.writes.overlap_check(distinct, state)
        call.leaves.clear()  # the caller's tensors must not be kept alive

    def fits(self, structure: Any, tensors: list[torch.Tensor]) -> bool:
        return (
            structure == self.structure
            and all(map(operator.call, self.recognisers, tensors))
            and torch.autograd.forward_ad._current_level < 0
            and (self.gpu is None or self.gpu == torch._C._cuda_getDevice())
        )

    def check_addresses(self, tensors: list[torch.Tensor]) -> None:
        if self.refusal:
            raise _Unverified(*self.refusal)
        addresses = [*map(torch.Tensor.data_ptr, tensors)]
        if addresses == self.addresses:
            return
        for path, place in self.places.items():
            if addresses[place] % 16:
                raise _Unverified("alignment", f"{path} is not aligned to 16 bytes; pass a clone of it")
            if path in self.same and addresses[place] != addresses[self.places[self.same[path]]]:
                raise _Unverified("arguments", f"{path} was verified only as the same tensor as {self.same[path]}")
        if self.check_overlap:
            self.check_overlap([tensors[place] for place in self.distinct])
        self.addresses = addresses


class _Guard:
    """A variant's `plan(guard, call, args, kwargs)` gives `run(tensors, args, kwargs)`, or None for another's call."""

    def __init__(self, name: str, original: Callable, variants: Any, verified: Verified) -> None:
        self.name, self.original, self.variants, self.verified = name, original, variants, verified
        self.signature = inspect.signature(original)
        self.plans: dict[tuple, _Plan] = {}
        self.state: dict[str, torch.Tensor] = {}
        self.planning = threading.RLock()
        self.fast_calls = 0
        self.reasons: collections.Counter[str] = collections.Counter()  # of the calls that ran the original

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(args, kwargs)

    def run(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        key, structure, tensors = _outline_call(args, kwargs)
        plan = self.plans.get(key)
        reason, advice = "settings", "it changes while it runs"
        for _ in range(3):
            try:
                if plan is None or not plan.fits(structure, tensors):
                    with self.planning:
                        if len(self.plans) >= _MOST_PLANS:
                            self.plans.clear()
                        plan = self.plans[key] = self.make_plan(args, kwargs, structure, tensors)
                plan.check_addresses(tensors)
                result = plan.run(tensors, args, kwargs)
            except _Changed:
                plan = None
            except _Unverified as cause:
                reason, advice = cause.args
                break
            else:
                self.fast_calls += 1
                return _as_contiguous(result, self.verified.contiguous)
        return self.fall_back(reason, advice, args, kwargs)

    def fall_back(self, reason: str, advice: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        self.count(reason, advice)
        return self.original(*args, **kwargs)

    def count(self, reason: str, advice: str) -> None:
        self.reasons[reason] += 1
        if self.reasons[reason] == 1 and advice and self.name:
            warnings.warn(f"{self.name} runs its original code, not kopt's fast path, because {advice}.", stacklevel=2)

    def make_plan(self, args: tuple, kwargs: dict[str, Any], structure: Any, tensors: list[torch.Tensor]) -> _Plan:
        if torch._C._is_any_autocast_enabled():
            raise _Unverified("autocast", "autocast is on; call it outside torch.autocast")
        if torch._C._is_tracing() or torch.autograd.forward_ad._current_level >= 0:
            raise _Unverified("tracing", "the call is being traced or differentiated; call it directly")
        self.check_gradients(tensors)
        for tensor in tensors:
            if not _is_plain(tensor):
                raise _Unverified("arguments", f"it is given a {type(tensor).__name__} without plain storage")
            self.check_device(tensor.device, "its inputs")
        plan = _Plan(structure, tensors, self.verified.device == "cuda" and torch.cuda.is_initialized())
        try:
            call = _Call(self.signature, self.verified.inputs, self.verified.ranges, args, kwargs)
        except _Unverified as cause:
            plan.refusal = cause.args
            return plan
        self.check_original()
        for variant in self.variants:
            if run := variant.plan(self, call, args, kwargs):
                plan.serve(run, self.verified, call, self.state)
                return plan
        raise _Unverified("shape", "no kernel covers this call; run kopt on it")

    def check_gradients(self, tensors: Any) -> None:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise _Unverified("gradients", "the call needs gradients; call it under torch.no_grad()")

    def check_device(self, device: torch.device, what: str) -> None:
        kind, arch = self.verified.device, self.verified.arch.rstrip("af")
        if device.type != kind:
            raise _Unverified("device", f"{what} are on {device}; move them to {kind}")
        if kind == "cuda" and device.index != torch.cuda.current_device():
            raise _Unverified("device", f"{what} are on {device}; call it under torch.cuda.device({device.index})")
        if kind == "cuda" and arch not in ("", found := "sm_{}{}".format(*torch.cuda.get_device_capability(device))):
            raise _Unverified("device", f"this GPU is {found}, not {arch}; run kopt on this GPU")

    def check_original(self) -> None:
        """Raises `_Unverified` unless it still computes what was verified."""


def _as_contiguous(result: Any, wanted: tuple[str, ...]) -> Any:
    """The result laid out as the original's, so that callers can go on using `.view` on it."""
    if not wanted or type(result) is torch.Tensor:
        return result.contiguous() if wanted else result
    leaves, structure = flatten(result)
    if all(leaf.is_contiguous() for leaf in leaves if isinstance(leaf, torch.Tensor)):
        return result
    pairs = zip(paths_of(structure), leaves, strict=True)
    laid_out = [leaf.contiguous() if path in wanted else leaf for path, leaf in pairs]
    return result if all(map(operator.is_, laid_out, leaves)) else unflatten(laid_out, structure)
