"""Saved kernels on a model built anew: what they serve, what they leave, and what the model can still do."""

import copy
import gc
import inspect
import io
import json
import pickle
import shutil
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn

import kopt
from kopt.api.saved import save
from tests.backend.quick import bundles_for

pytestmark = pytest.mark.filterwarnings("ignore:.*original code")


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.embed, self.head, self.scale = nn.Embedding(50, width), nn.Linear(width, width), 0.5
        self.eval()

    def forward(self, ids, mask=None):
        if ids.dim() != 2:
            raise ValueError("ids must be a batch")
        x = nn.functional.linear(self.embed(ids), self.head.weight * self.scale, self.head.bias)
        return {"pooled": (x * mask[..., None]).sum(1), "length": ids.shape[1]}


def call(model, batch=3, length=7, device="cpu"):
    ids = torch.arange(batch * length, device=device).view(batch, length) * 7 % 50
    return model(ids, mask=(ids % 3 > 0).long())


def agrees(model, *shape):
    torch.testing.assert_close(call(model, *shape), call(lambda *a, **k: Net.forward(model, *a, **k), *shape))
    return True


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    with torch.no_grad():
        bundles = bundles_for(Net(), lambda m: [call(m, 2, 5), call(m, 4, 9), call(m, 3, 30)])
    return save(bundles, tmp_path_factory.mktemp("saved") / "kernels")


def test_they_serve_other_weights_at_any_size_in_the_ranges_and_no_other(kernels):
    model = Net()
    assert kopt.apply(model, kernels) is model and type(model) is Net
    assert all(agrees(model, *shape) for shape in [(1, 1), (1, 200), (8, 256), (5, 33)])
    assert kopt.stats(model) == kopt.Stats(4, 0, {})
    with pytest.warns(UserWarning, match="^Net runs its original code.*257, and only 1 to 256") as caught:
        assert agrees(model, 2, 257) and agrees(model, 9, 5)
    assert (len(caught), kopt.stats(model)) == (1, kopt.Stats(4, 2, {"shape": 2}))


def test_another_computation_gets_the_original_or_with_strict_an_error(kernels):
    wider, scaled = kopt.apply(Net(16), kernels), kopt.apply(Net(), kernels, strict=True)
    assert agrees(wider) and kopt.stats(wider).reasons == {"shape": 1}
    scaled.scale = 0.25
    with pytest.raises(kopt.FellBack, match=r"is 0\.25, where the kernels have 0\.5") as caught:
        call(scaled)
    assert caught.value.reason == "settings"


def test_gradients_come_from_the_original(kernels):
    model = kopt.apply(Net(), kernels)
    with torch.enable_grad():
        call(model)["pooled"].sum().backward()
    assert model.head.weight.grad.any() and kopt.stats(model).reasons == {"gradients": 1}


def test_a_bad_call_raises_the_originals_error_and_costs_no_later_call_its_kernels(kernels):
    model, ids = kopt.apply(Net(), kernels), torch.ones(2, 3).long()
    with pytest.raises(ValueError, match="must be a batch"):
        model(ids[0])
    with pytest.raises(RuntimeError, match="must match the size"):
        model(ids, mask=torch.ones(2, 4).long())
    with pytest.raises(IndexError):
        model(ids * 50, mask=ids)
    assert agrees(model) and kopt.stats(model).fast_calls == 1


def test_the_model_copies_pickles_and_comes_back_as_it_was(kernels):
    model = Net()
    before = dict(vars(model)), list(model.state_dict()), inspect.signature(model.forward)
    call(kopt.apply(model, kernels))
    assert (list(model.state_dict()), inspect.signature(model.forward)) == before[1:]
    torch.save(model, buffer := io.BytesIO())
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    for other in (copy.deepcopy(model), loaded):
        other.head.weight.add_(1)
        assert agrees(other) and kopt.stats(other) == kopt.Stats(1, 0, {})
    shallow = copy.copy(model)
    shallow.scale = 3.0
    assert agrees(shallow) and agrees(pickle.loads(pickle.dumps(shallow)))
    assert "forward" not in vars(model._replicate_for_data_parallel())
    assert vars(kopt.remove(model)) == before[0]


def test_replaced_weights_and_dropped_models_are_freed(kernels):
    model = kopt.apply(Net(), kernels)
    call(model)
    old = weakref.ref(model.embed.weight.untyped_storage())
    model.double()
    gc.collect()
    assert old() is None
    call(model.float())
    new = weakref.ref(model.embed.weight.untyped_storage())
    del model
    gc.collect(), gc.collect()
    assert new() is None


def test_threads_are_counted_apart(kernels):
    model, results = kopt.apply(Net(), kernels), []
    call(model)
    work = torch.no_grad()(lambda length: results.extend(agrees(model, 2, length) for _ in range(10)))
    threads = [threading.Thread(target=work, args=(length,)) for length in (9, 300)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(results) == 20 and kopt.stats(model) == kopt.Stats(11, 10, {"shape": 10})


def test_the_folder_is_text_without_paths(kernels):
    texts = {path.name: path.read_text() for path in kernels.rglob("*") if path.is_file()}
    assert {name.rpartition(".")[2] for name in texts} == {"json", "py"}
    assert not [name for name, text in texts.items() if "/tmp" in text or "pickle" in text or "embed." in text]


def edit_record(home, **changes):
    (home / "bundle.json").write_text(json.dumps(json.loads((home / "bundle.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda home: shutil.rmtree(home.parent), "Cannot read saved kernels"),
        (lambda home: next(home.glob("graph_*.py")).write_text("x = 1"), "has changed since it was audited"),
        (lambda home: next(home.glob("variant_*.py")).unlink(), "cannot be read"),
        (lambda home: edit_record(home, binding={}), "has changed since it was saved"),
        (lambda home: edit_record(home, format=99), "from a newer kopt"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused_and_the_model_left_alone(kernels, tmp_path, damage, cause):
    damage(next(shutil.copytree(kernels, tmp_path / "copy").iterdir()))
    model = Net()
    with pytest.raises(kopt.InputError, match=cause):
        kopt.apply(model, tmp_path / "copy")
    assert "forward" not in vars(model)


@pytest.mark.parametrize("dynamic", [None, True])
def test_as_a_torch_compile_backend(kernels, tmp_path, dynamic):
    model, folder = Net(), shutil.copytree(kernels, tmp_path / "own")
    compiled = torch.compile(model, backend=kopt.stats and "kopt", dynamic=dynamic, options={"kernels": folder})
    for shape in (3, 7), (2, 11):
        torch.testing.assert_close(call(compiled, *shape), call(model, *shape))
    assert kopt.stats(compiled) == kopt.Stats(2, 0, {})
    model.embed.register_forward_hook(lambda module, args, result: result.relu())
    torch.testing.assert_close(call(compiled), call(model))
    assert kopt.stats(compiled).reasons == {"computation": 1}
    torch._dynamo.reset()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_outer_compile_keeps_the_kernels(kernels, fullgraph):
    model = kopt.apply(Net(), kernels)

    def outer(ids, mask):
        return model(ids.flip(0), mask=mask)["pooled"].sin()

    compiled = torch.compile(outer, backend="aot_eager", fullgraph=fullgraph)
    shapes = [(3, 7), (2, 11), (4, 300)]
    found = [call(compiled, *shape) for shape in shapes]
    assert kopt.stats(model) == kopt.Stats(2, 1, {"shape": 1})
    kopt.remove(model)
    torch.testing.assert_close(found, [call(outer, *shape) for shape in shapes])
    torch._dynamo.reset()


def test_one_model_after_another_may_compile_its_own_call_as_generate_does(kernels):
    for model in kopt.apply(Net(), kernels), kopt.apply(Net(), kernels):
        call(torch.compile(model.__call__, backend="eager"))
        assert kopt.stats(model) == kopt.Stats(1, 0, {})
    torch._dynamo.reset()


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_the_kernels(kernels, strict):
    model, ids = kopt.apply(Net(), kernels), torch.ones(3, 7).long()
    free = {1: torch.export.Dim("length", min=2, max=500)}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*original code")
        program = torch.export.export(model, (ids,), {"mask": ids.clone()}, dynamic_shapes=(free, free), strict=strict)
    assert "kopt.kernels" in str(program.graph)
    found = call(program.module(), 3, 20)
    assert kopt.stats(model) == kopt.Stats(1, 0, {})
    torch.testing.assert_close(found, call(kopt.remove(model), 3, 20))
