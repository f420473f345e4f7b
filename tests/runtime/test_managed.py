import copy

import pytest
import torch

from kopt.runtime import managed


def module_on(device, replay):
    @managed(replay="eval" if replay else "", written=("calls",) if replay == "counting" else ())
    class Packed(torch.nn.Module):
        prepared = runs = 0

        def __init__(self):
            super().__init__()
            self.left, self.right = torch.nn.Linear(8, 4, bias=False), torch.nn.Linear(8, 4, bias=False)
            self.register_buffer("calls", torch.zeros(()))

        def prepare_weights(self):
            Packed.prepared += 1
            self.both = torch.cat([self.left.weight, self.right.weight])

        def forward(self, x):
            Packed.runs += 1
            if replay == "counting":
                self.calls += 1
            return (x @ self.both.T).relu()

    return Packed().to(device).eval()


def assert_right(module, x):
    torch.testing.assert_close(module(x), torch.cat([module.left(x), module.right(x)], 1).relu())


@pytest.mark.parametrize(
    ("device", "replay"),
    [("cpu", ""), *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in ("plain", "counting"))],
)
@torch.no_grad()
def test_weights_are_prepared_once_and_again_after_each_change(device, replay):
    module = module_on(device, replay)
    kind = type(module)
    for _ in range(6):
        assert_right(module, torch.randn(5, 8, device=device))
    assert kind.prepared == 1
    assert kind.runs < 6 if replay else kind.runs == 6
    assert module.calls == 6 * (replay == "counting")

    module.load_state_dict({name: torch.randn_like(each) for name, each in module.state_dict().items()})
    assert_right(module, torch.randn(5, 8, device=device))
    module.left.weight = torch.nn.Parameter(torch.randn(4, 8, device=device))
    assert_right(module, torch.randn(3, 8, device=device))
    assert kind.prepared == 3

    twin = copy.deepcopy(module)
    twin.right.weight.mul_(2)
    for each in (twin, module, twin):
        assert_right(each, torch.randn(3, 8, device=device))
