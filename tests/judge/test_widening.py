"""In float64, a large table is widened a part at a time, and gives what it would give whole."""

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from kopt.judge.task import precision


class Widest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.dtype == torch.float64:
            self.elements = max(self.elements, result.numel())
        return result


def test_a_tied_table_is_never_held_whole_in_float64(monkeypatch):
    monkeypatch.setattr(precision, "_LARGE_ELEMENTS", 1000)
    table, tokens = torch.randn(101, 32, generator=torch.manual_seed(0)).bfloat16(), torch.tensor([[3, 100]])
    with Widest() as widest, precision.in_float64():
        found = functional.linear(functional.embedding(tokens, table), table)
    torch.testing.assert_close(found, table.double()[tokens] @ table.double().T, rtol=1e-14, atol=1e-14)
    assert 0 < widest.elements <= 1000
