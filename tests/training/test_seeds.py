"""What the two halves must keep of a module's forward pass."""

import textwrap

import pytest

from tests.training.steps import IMPORTS, assert_trains_alike, seed_of


def task(init, forward, inputs="torch.randn(6, 16)", before=""):
    lines = [textwrap.indent(textwrap.dedent(part).strip(), " " * 8) for part in (init, forward)]
    getter = (
        f"def get_input_sets():\n    return {inputs}"
        if inputs[0] == "["
        else f"def get_inputs():\n    return [{inputs}]"
    )
    return (
        f"{IMPORTS}{textwrap.dedent(before)}\n"
        "class Model(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        f"{lines[0]}\n\n    def forward(self, x, y=None):\n{lines[1]}\n\n{getter}\n"
    )


REVERSAL = """
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x.view_as(x)

        @staticmethod
        def backward(ctx, dy):
            return -ctx.factor * dy, None

    reverse = Reversed.apply
    from torch.utils.checkpoint import checkpoint
"""
TASKS = {
    "where gradients stop": task(
        """
        self.a, self.frozen, self.unused = nn.Linear(16, 16), nn.Linear(16, 16).requires_grad_(False), nn.Linear(2, 2)
        """,
        """
        h = self.frozen(self.a(x).tanh())
        with torch.no_grad():
            scale = h.abs().mean()
        h = checkpoint(torch.sin, h, use_reentrant=False) + checkpoint(self.a, h, use_reentrant=False)
        constant = (h.round() - h).detach() * x.data * self.a.bias.detach()
        return reverse(h, 0.5) / scale + constant + torch.tensor([1.0, 2.0]).repeat(8)
        """,
        before=REVERSAL,
    ),
    "results of every kind, and state": task(
        "self.conv, self.norm = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8)",
        """
        h = F.max_pool2d(self.norm(self.conv(x)).relu_(), 2)
        g = h * 2
        g[:, 0] = h[:, 1]
        return {"h": h, "again": h, "part": h[0], "g": g, "best": h.argmax(1), "input": x, "size": 3}
        """,
        "torch.randn(4, 3, 8, 8)",
    ),
    "dropout": task(
        "self.a, self.drop = nn.Linear(16, 16), nn.Dropout(0.3)",
        """
        later, turned = self.drop(x.cumsum(1)), F.dropout(self.a(x).T.sin(), 0.2, self.training)
        return turned.T.cos() + self.a(later)
        """,
    ),
    "free sizes": task(
        "self.norm, self.qkv, self.table = nn.LayerNorm(16), nn.Linear(16, 48, bias=False), nn.Embedding(20, 16)",
        """
        q, k, v = self.qkv(self.norm(x + self.table(y))).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2).mean(1)
        """,
        "[[torch.randn(b, n, 16), torch.randint(20, (b, n))] for b, n in ((2, 5), (4, 19), (3, 7))]",
    ),
}


@pytest.mark.parametrize("name", [pytest.param(each, marks=[pytest.mark.slow] * (each != "dropout")) for each in TASKS])
def test_the_gradients_are_the_originals(name):
    assert_trains_alike(seed_of(TASKS[name])[0])


@pytest.mark.slow
def test_an_encoder_layer_draws_the_originals_masks():
    init = "self.layer = nn.TransformerEncoderLayer(16, 2, 24, 0.1, batch_first=True)"
    assert_trains_alike(seed_of(task(init, "return self.layer(x)", "torch.randn(3, 7, 16)"), plain=True)[0])
