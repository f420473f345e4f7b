"""A module that reaches its settings in every way, and the changes that a user might make to it."""

import functools
import types

import numpy
import torch
from torch import nn
from torch.nn.utils import parametrize

TASK = """
import dataclasses
import functools
import math
import types

import numpy
import torch
import torch.nn.functional as F
from torch import nn

SCALE = 1.5
TABLE = {"shift": [0.25]}


def helper(x, power=2):
    return x**power * helper.gain * math.sqrt(SCALE)


helper.gain = 0.5


def make_gate(slope):
    offsets = torch.linspace(0, 1, 8, device="cpu")
    return lambda x: F.leaky_relu(x + offsets.to(x.device), slope)


@dataclasses.dataclass(slots=True)
class Inner:
    temperature: float = 2.0


class Base(nn.Module):
    OFFSET = 0.125

    def forward(self, x):
        return x + self.OFFSET


class Block(Base):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.second.weight = self.first.weight
        self.width = 8

    @property
    def factor(self):
        return self.width**-0.5

    @staticmethod
    def squash(x):
        return x.tanh()

    @torch.no_grad()
    def forward(self, x):
        return self.squash(self.norm(self.second(self.first(super().forward(x))))) * self.factor


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.batch_norm, self.head = nn.BatchNorm1d(8), nn.Sequential(nn.Linear(8, 8), nn.GELU())
        self.register_buffer("mask", torch.linspace(1, 2, 8), persistent=False)
        self.config = types.SimpleNamespace(inner=Inner(), name="anything")
        self.act, self.gate, self.bound = torch.sigmoid, make_gate(0.1), functools.partial(torch.clamp, max=3.0)
        self.scales, self.options, self.array = [1.0, 2.0], {"flip": False}, numpy.array([1.0, 3.0])
        self.gain_0, self.label = 1.25, "unused"
        self.eval()

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        x = self.gate(self.head(self.batch_norm(x))) + helper(self.act(x)) + TABLE["shift"][0]
        x = self.bound(x * self.mask / self.config.inner.temperature) * self.scales[1] * float(self.array[1])
        return (x.flip(0) if self.options["flip"] else x) * getattr(self, "extra", 1.0) * self.gain_0
"""


def setting(owner, name, value):
    """A change that sets an attribute, an item or a global, and returns what undoes it."""

    def change(file, model):
        target = owner(file, model)
        if isinstance(target, dict | list | numpy.ndarray):
            old, target[name] = target[name], value(file) if callable(value) else value
            return lambda: target.__setitem__(name, old)
        own = getattr(target, "__dict__", None)
        had = own is None or name in own or name.startswith("__") or name in getattr(target, "_modules", ())
        old = own[name] if own and name in own else getattr(target, name, None)
        setattr(target, name, value(file) if callable(value) else value)
        return lambda: setattr(target, name, old) if had else delattr(target, name)

    return change


def hook(register):
    return lambda file, model: register(model).remove


def parametrized(file, model):
    parametrize.register_parametrization(model.head[0], "weight", nn.Tanh())
    return lambda: parametrize.remove_parametrizations(model.head[0], "weight", leave_parametrized=False)


def untied(file, model):
    block = model.blocks[0]
    block.second.weight = nn.Parameter(block.first.weight + 1)
    return lambda: setattr(block.second, "weight", block.first.weight)


def appended(file, model):
    model.head.append(nn.ReLU().eval())
    return lambda: model.head.pop(2)


def closed_over(file, model):
    tensor = model.gate.__closure__[0].cell_contents
    tensor.neg_()
    return tensor.neg_


def root(file, model):
    return model


def absolute(module, args, result):
    return result.abs() if isinstance(module, nn.LayerNorm) else None


# After each of these the kernels are wrong, until it is undone.
SETTINGS = {
    "an attribute": setting(root, "gain_0", 3.0),
    "an attribute that was absent": setting(root, "extra", 2.0),
    "a nested config": setting(lambda f, m: m.config.inner, "temperature", 0.5),
    "a new config": setting(root, "config", lambda f: types.SimpleNamespace(inner=f.Inner(7.0))),
    "a list item": setting(lambda f, m: m.scales, 1, 5.0),
    "a dict item": setting(lambda f, m: m.options, "flip", True),
    "an array item": setting(lambda f, m: m.array, 1, 4.0),
    "a function": setting(root, "act", lambda f: torch.relu),
    "a partial's keyword": setting(lambda f, m: m.bound.keywords, "max", 0.1),
    "a closure": setting(root, "gate", lambda f: f.make_gate(0.9)),
    "a cell": setting(lambda f, m: m.gate.__closure__[1], "cell_contents", 0.7),
    "a tensor in a closure": closed_over,
    "a global": setting(lambda f, m: vars(f), "SCALE", 9.0),
    "an item of a global": setting(lambda f, m: f.TABLE["shift"], 0, 1.0),
    "a global function": setting(lambda f, m: vars(f), "helper", lambda f: torch.cos),
    "a function's attribute": setting(lambda f, m: f.helper, "gain", 4.0),
    "a default": setting(lambda f, m: f.helper, "__defaults__", (3,)),
    "reloaded code": setting(lambda f, m: f.Block.squash, "__code__", lambda f: (lambda x: x.sin()).__code__),
    "a class attribute": setting(lambda f, m: f.Base, "OFFSET", 2.0),
    "a class attribute, shadowed": setting(lambda f, m: m.blocks[1], "OFFSET", 2.0),
    "a base class's method": setting(lambda f, m: f.Base, "forward", lambda f: lambda self, x: x * 2),
    "what a property reads": setting(lambda f, m: m.blocks[1], "width", 2),
    "a stock layer's eps": setting(lambda f, m: m.blocks[0].norm, "eps", 1.0),
    "a stock layer's option": setting(lambda f, m: m.batch_norm, "eps", 1.0),
    "a layer's forward": setting(lambda f, m: m.head[1], "forward", lambda f: torch.cos),
    "a stock class's forward": setting(lambda f, m: nn.GELU, "forward", lambda f: lambda self, x: -x),
    "a function of torch": setting(lambda f, m: nn.functional, "gelu", lambda f: lambda x, approximate: -x),
    "a layer's class": setting(lambda f, m: m.head[1], "__class__", lambda f: nn.Tanh),
    "a replaced layer": setting(lambda f, m: m.head, "1", lambda f: nn.Tanh().eval()),
    "an appended layer": appended,
    "a layer's mode": setting(lambda f, m: m.batch_norm, "training", True),
    "a hook": hook(lambda m: m.blocks[1].norm.register_forward_hook(absolute)),
    "a hook before": hook(lambda m: m.head.register_forward_pre_hook(lambda _, args: (args[0] * 2,))),
    "a global hook": hook(lambda m: nn.modules.module.register_module_forward_hook(absolute)),
    "a parametrization": parametrized,
    "untied weights": untied,
}


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def calibrated(model):
    model.batch_norm.train()(torch.randn(16, 8, device=model.mask.device) * 3)
    model.batch_norm.eval()


def swapped(model):
    one, other = model.head[0], model.blocks[1].first
    one.bias, other.bias = other.bias, one.bias


def unaligned(model):
    for weight in model.parameters():
        weight.data = torch.cat([weight.new_zeros(1), weight.flatten()])[1:].view_as(weight)


def head_weight(change):
    return lambda model: setattr(model.head[0].weight, "data", change(model.head[0].weight.data))


# The fast path follows these.
UPDATES = {
    "in place": lambda model: model.head[0].weight.mul_(0.9),
    "one element": lambda model: model.head[0].weight[3, 5].add_(0.5),
    "through .data": lambda model: model.head[0].weight.data.add_(0.05),
    "through an alias": lambda model: model.batch_norm.running_var.data.mul_(1.1),
    "a fused optimiser": fused_step,
    "batch norm's statistics": calibrated,
    "loaded": lambda model: model.load_state_dict({key: each * 2 for key, each in model.state_dict().items()}),
    "new memory": head_weight(lambda weight: weight.flip(0)),
    "transposed in the same memory": head_weight(lambda weight: weight.T),
    "a new parameter": lambda model: setattr(model.head[0], "bias", nn.Parameter(model.head[0].bias + 0.1)),
    "swapped": swapped,
    "off alignment": unaligned,
    "converted and back": lambda model: model.double().float(),
    "an unsaved buffer": lambda model: model.mask.data.mul_(1.1),
    "an attribute that nothing reads": lambda model: setattr(model.head[0], "note", object()),
    "an equal value": lambda model: setattr(model.blocks[0].norm, "eps", float("1e-5")),
    "a hook on the module itself": lambda model: model.register_forward_hook(functools.partial(lambda *_: None)),
}
