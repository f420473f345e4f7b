"""Small tasks that each exercise one thing that a seed must get right."""

import textwrap


def task(forward, inputs="torch.randn(5, 37)", init="", signature="x", header=""):
    def block(text):
        return textwrap.indent(textwrap.dedent(text).strip(), " " * 8)

    return f"""\
import torch
import torch.nn.functional as F
from torch import nn
{header}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
{block(init)}

    def forward(self, {signature}):
{block(forward)}


def get_inputs():
    return [{inputs}]


def get_init_inputs():
    return []
"""


CONVOLUTION_BLOCK = task(
    "y = self.body(x)\nreturn torch.cat([y, self.side(x)], 1)",
    inputs="torch.randn(2, 3, 7, 9)",
    init="""
    self.body = nn.Sequential(nn.Conv2d(3, 5, 3, padding=1), nn.BatchNorm2d(5), nn.ReLU(inplace=True), nn.Dropout())
    self.side = nn.Conv2d(3, 2, 1)
    """,
)

TASKS = {
    "nested results": task(
        """
        y = (x * scale).softmax(-1)
        ordered = collections.OrderedDict(y=y + 2)
        return {"y": y, "rest": [None, 3, (y.sum(0),)], "pair": Pair(x + 1, y), "max": x.max(1)}, ordered
        """,
        signature="x, scale=0.5",
        header="import collections\nPair = collections.namedtuple('Pair', 'a b')",
    ),
    "changed input": task("x.mul_(2)\nx[:, :3] += 1\nreturn x.sin()"),
    "write through a view": task("y = x.cos()\nrow = y[0]\ny.relu_()\ny[1].zero_()\nreturn row + y"),
    "shape changed in place": task("y = x.exp()\nz = y + 1\ny.unsqueeze_(0).transpose_(1, 2)\nreturn y * 2, z"),
    "rebound attribute": task(
        "self.last = (self.last + x).tanh()\nreturn self.last * 2", init="self.last = torch.ones(5, 37)"
    ),
    "constants": task(
        "return torch.minimum(x[:, :3] * torch.tensor([1.0, -2.0, 3.0], device=x.device), torch.tensor(0.5))"
        ".clamp(-float('inf'), 0.4)"
    ),
    "global tensor": task("return (x + table[:37].to(x.device)).abs()", header="table = torch.linspace(0, 1, 5000)"),
    "names of ours in the task": task(
        "return (self.weights['a b'] * buf0 + device[0] + device[1]).relu()",
        inputs="torch.randn(37), [torch.randn(37), torch.randn(37)]",
        init="self.weights = nn.ParameterDict({'a b': torch.randn(37)})",
        signature="buf0, device",
        header="map_add_mul_relu = MAP_ADD_MUL_RELU_KNOBS = relu = 1",
    ),
    "indices": task(
        "return self.table(x).cumsum(1).argmax(-1)",
        inputs="torch.randint(11, (3, 6))",
        init="self.table = nn.Embedding(11, 7)",
    ),
    "helpers of the compiler": task(
        "return x.sort(-1)[0], (x * 9).long() // 2 % 3, (x > 2).any(1), x.prod(1), x.var(1), x.logcumsumexp(1)"
    ),
    "library rnn": task(
        "return self.rnn(x * 2)[0][:, -1].tanh()",
        inputs="torch.randn(2, 4, 5)",
        init="self.rnn = nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True)",
    ),
    "transposed input": task("return (x.t().contiguous().view(-1) + 1).square()", inputs="torch.randn(6, 5).t()"),
    "convolution block": CONVOLUTION_BLOCK,
}


def ranged(forward, shapes, inputs="torch.randn(shape)", **more):
    """A task with a set of inputs for each of these shapes."""
    return task(forward, **more) + f"\n\ndef get_input_sets():\n    return [[{inputs}] for shape in {shapes}]\n"
