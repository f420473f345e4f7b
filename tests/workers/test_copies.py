import threading
from functools import partial

import pytest
import torch
from torch import nn

from kopt.judge.task.copies import copy_module


def through_helper(linear):
    def inner(x):
        return linear(x)

    return lambda x: inner(x)


def through_list(linear):
    layers = [{"only": linear}]
    return lambda x: layers[0]["only"](x)


def through_method(linear):
    forward = linear.forward
    return lambda x: forward(x)


def through_weights(linear):
    weight, bias = linear.weight, linear.bias
    return lambda x: x @ weight.T + bias


def through_hook(linear):
    passing = nn.Identity()
    passing.register_forward_hook(lambda module, args, result: linear(result))
    return passing


def through_recursion(linear):
    def descend(x, depth=2):
        return descend(x, depth - 1) if depth else linear(x)

    return descend


WAYS = {
    "self": lambda model: lambda x: model.linear(x),
    "a default": lambda model: lambda x, linear=model.linear: linear(x),
    "a keyword default": lambda model: lambda x, *, linear=model.linear: linear(x),
    "a partial": lambda model: partial(lambda scale, x: scale * model.linear(x), 1),
    **{
        way.__name__: lambda model, way=way: way(model.linear)
        for way in (through_helper, through_list, through_method, through_weights, through_hook, through_recursion)
    },
}


@pytest.mark.parametrize("way", WAYS)
@torch.no_grad()
def test_a_function_in_the_copy_uses_the_copys_weights(way):
    model, x = nn.Module(), torch.ones(1, 3)
    model.linear = nn.Linear(3, 3)
    model.call = WAYS[way](model)
    copied = copy_module(model)
    copied.linear.bias += 1
    torch.testing.assert_close(model.call(x), model.linear(x))
    torch.testing.assert_close(copied.call(x), model.linear(x) + 1)


class TooLarge:
    def __deepcopy__(self, memo):
        raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("beside_a_lock", [False, True])
def test_what_finds_no_room_is_not_shared_instead(beside_a_lock):
    model = nn.Module()
    model.lock = threading.Lock() if beside_a_lock else None
    model.cache = TooLarge()
    with pytest.raises(torch.OutOfMemoryError):
        copy_module(model)


def test_what_the_module_does_not_own_stays_shared():
    model, calls, outside = nn.Module(), [], nn.Linear(1, 1)
    model.call = lambda: calls.append(outside)
    model.activation = nn.functional.relu
    assert copy_module(model).activation is nn.functional.relu
    copy_module(model).call()
    assert calls == [outside]
