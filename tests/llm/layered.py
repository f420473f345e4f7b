"""A model that is large enough to be cut into regions, and model-written answers for them."""

SOURCE = """\
import torch
import torch.nn as nn


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x, mask):
        left, right = self.left(x), self.right(x)
        for _ in range(4):
            left = torch.sin(left) * right + 0.5
        return left * mask.unsqueeze(-1)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        hidden = self.up(x)
        for _ in range(3):
            hidden = torch.sigmoid(hidden) * hidden + 0.25
        return self.down(hidden) / torch.sqrt(torch.tensor(4.0))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.ModuleDict({"mixer": Mixer(), "gate": Gate()}) for _ in range(3))
        self.eval()

    def forward(self, x, present):
        mask = present.float() * 0.5
        for layer in self.layers:
            x = x + layer["mixer"](x, mask)
            x = x + layer["gate"](x)
        return x


def get_inputs():
    return [torch.randn(2048, 16), torch.rand(2048) < 0.8]


def get_init_inputs():
    return []
"""

# Both name their kernel and its knobs alike, as answers that know nothing of each other do.
MIXER = """\
# Idea: one matmul, then one kernel
FUSED_KNOBS = {"ROWS": 64}
FUSED_CHOICES = {"ROWS": (32, 64)}


@triton.jit
def fused(both, x, mask, out, n, ROWS: tl.constexpr):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, 16)[None, :]
    left, right = tl.load(both + row * 32 + column, row < n), tl.load(both + row * 32 + 16 + column, row < n)
    for _ in tl.static_range(4):
        left = tl.sin(left) * right + 0.5
    result = tl.load(x + row * 16 + column, row < n) + left * tl.load(mask + row, row < n)
    tl.store(out + row * 16 + column, result, row < n)


def prepare_region_mixer(device, weights):
    sides = ("layers.0.mixer.left", "layers.0.mixer.right")
    return {kind: torch.cat([weights[f"{side}.{kind}"] for side in sides]) for kind in ("weight", "bias")}


def region_mixer(device, weights, prepared, x, mask, *sizes):
    both, out = F.linear(x, prepared["weight"], prepared["bias"]), torch.empty_like(x)
    fused[(triton.cdiv(len(x), FUSED_KNOBS["ROWS"]),)](both, x, mask, out, len(x), **FUSED_KNOBS)
    return (out,)
"""

GATE = """\
# Idea: the activations in one kernel
FUSED_KNOBS = {"BLOCK": 1024}


@triton.jit
def fused(hidden, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(hidden + at, at < n)
    for _ in tl.static_range(3):
        value = tl.sigmoid(value) * value + 0.25
    tl.store(hidden + at, value, at < n)


def region_gate(device, weights, prepared, x, *sizes):
    hidden = F.linear(x, weights["layers.0.gate.up.weight"], weights["layers.0.gate.up.bias"])
    fused[(triton.cdiv(hidden.numel(), FUSED_KNOBS["BLOCK"]),)](hidden, hidden.numel(), **FUSED_KNOBS)
    return (x + F.linear(hidden, weights["layers.0.gate.down.weight"], weights["layers.0.gate.down.bias"]) / 2,)
"""


def fenced(code):
    return f"```python\n{code}```\n"
