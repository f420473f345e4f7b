import collections
import dataclasses
import enum
import logging
import pathlib
import types

import pytest
import torch
import triton.language as tl

from kopt.export.runtime.flatten import arguments_by_path, flatten, leaves_by_path, map_tensors, unflatten

X = torch.ones(2)
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    values: torch.Tensor
    scale: float = 2.0


class Cache:
    def __init__(self, *keys):
        self.keys = list(keys)


class Limited(dict):
    def __init__(self, limit):
        super().__init__(keys=X)
        self.limit = limit


class Dotted(dict):
    def __init__(self):
        super().__init__(keys=X)
        self.__dict__ = self


@pytest.mark.parametrize(
    ("value", "paths"),
    [
        (X, [""]),
        ((X, [None, {"a": X}]), ["[0]", "[1][0]", "[1][1]['a']"]),
        (Pair(X, 1), ["[0]", "[1]"]),
        (X.max(0), ["[0]", "[1]"]),
        (torch.Size([2, 3]), ["[0]", "[1]"]),
        (collections.defaultdict(list, a=[X]), ["['a'][0]"]),
        (collections.deque([X], maxlen=3), ["[0]"]),
        (collections.UserDict(a=X), ["['a']"]),
        (Frozen(X), [".values", ".scale"]),
        (types.SimpleNamespace(a=X), [".a"]),
        (Cache(X), [".keys[0]"]),
        (Cache(), []),
        (Limited(4), ["['keys']", ".limit"]),
        (Dotted(), ["['keys']"]),
    ],
)
def test_paths_and_the_way_back(value, paths):
    assert list(leaves_by_path(value, "")) == paths
    leaves, structure = flatten(value)
    rebuilt = unflatten(leaves, structure)
    assert type(rebuilt) is type(value)
    again, same = flatten(rebuilt)
    assert same == structure and all(new is old or new == old for new, old in zip(again, leaves, strict=True))


@pytest.mark.parametrize(
    "value",
    [torch.relu, Cache, enum.Enum("Mode", "A").A, pathlib.Path("a"), logging.getLogger("a"), tl.float32, torch.int8],
)
def test_what_only_names_something_is_a_leaf(value):
    assert flatten(value) == ([value], None)


def test_shared_and_circular_containers_stay_so():
    cache = Cache(X)
    cache.owner = cache
    assert list(arguments_by_path((cache,), {"again": cache, "n": 3})) == ["args[0].keys[0]", "kwargs['n']"]
    first, second = map_tensors(torch.neg, (cache, cache))
    assert first is second is first.owner and first is not cache and first.keys[0].tolist() == [-1, -1]


def test_transformers_caches_and_outputs():
    from transformers import DynamicCache, LlamaConfig, StaticCache
    from transformers.modeling_outputs import BaseModelOutput

    keys = torch.ones(1, 2, 3, 4)
    config = LlamaConfig(num_hidden_layers=1, hidden_size=8, num_attention_heads=2)
    for cache in (DynamicCache(), StaticCache(config, max_cache_len=8)):
        cache.update(keys, keys, 0)
        assert arguments_by_path((), {"cache": cache})["kwargs['cache'].layers[0].keys"] is cache.layers[0].keys
        copy = map_tensors(torch.clone, cache)
        copy.update(keys, keys, 0)
        assert (int(cache.get_seq_length()), int(copy.get_seq_length())) == (3, 6)
    output = BaseModelOutput(last_hidden_state=X)
    assert list(leaves_by_path(output)) == ["output['last_hidden_state']"]
    assert map_tensors(torch.neg, output).last_hidden_state.tolist() == [-1, -1]
