"""Mixtures of experts, in the ways that people write them."""

from tests.synth.modules import task

HEADER = """
class Expert(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(24, 40, bias), nn.Linear(24, 40, bias), nn.Linear(40, 24, bias)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))
"""
GATED = "self.experts = nn.ModuleList(Expert() for _ in range(5))"
PLAIN = "self.experts = nn.ModuleList(nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 24)) for _ in range(5))"
STACKED = """
self.first = nn.Parameter(torch.randn(5, 80, 24) / 5)
self.last = nn.Parameter(torch.randn(5, 24, 40) / 6)
"""
TOP = "weights, chosen = scores.softmax(-1).topk(2, -1)\nweights = (weights / weights.sum(-1, True)).to(x.dtype)\n"
INPUTS = "torch.randn(37, 24), torch.randn(37, 5)"


def mixture(forward, init=GATED, routing=TOP, inputs=INPUTS, signature="x, scores"):
    return task(routing + forward.strip(), inputs, init, signature, HEADER)


WHERE = """
out = torch.zeros_like(x)
for number, expert in enumerate(self.experts):
    rows, slots = torch.where(chosen == number)
    out.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
return out
"""
ADD = "    out.index_add_"

LOOPS = {
    "where": mixture(WHERE),
    "one-hot masks and stacked weights": mixture(
        """
out = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
masks = F.one_hot(chosen, 5).permute(2, 1, 0)
for number in range(5):
    slots, rows = torch.where(masks[number])
    gate, up = F.linear(x[None, rows].reshape(-1, 24), self.first[number]).chunk(2, -1)
    y = F.linear(F.gelu(gate, approximate="tanh") * up, self.last[number]) * weights[rows, slots, None]
    out.index_add_(0, rows, y.to(x.dtype))
return out + x
""",
        STACKED,
    ),
    "boolean masks for each slot": mixture(
        """
out = torch.zeros_like(x)
for slot in range(2):
    for number, expert in enumerate(self.experts):
        mask = chosen[:, slot] == number
        out[mask] += weights[mask, slot].unsqueeze(-1) * expert(x[mask])
return out
""",
        PLAIN,
    ),
    "a sparse softmax": mixture(
        """
best, chosen = scores.topk(2)
gates = torch.full_like(scores, float("-inf")).scatter(-1, chosen, best).softmax(-1).to(x.dtype)
x = x.view(1, 37, 24)
out = torch.zeros_like(x)
for number, expert in enumerate(self.experts):
    mask = (chosen == number).any(-1)
    out[mask[None]] += expert(x.view(-1, 24)[mask]) * gates[mask, number].unsqueeze(1)
return out
""",
        routing="",
    ),
    "repeated rows": mixture(
        """
rows, flat = x.repeat_interleave(2, dim=0), chosen.view(-1)
y = torch.empty_like(rows)
for number, expert in enumerate(self.experts):
    y[flat == number] = expert(rows[flat == number])
return (y.view(*weights.shape, -1) * weights.unsqueeze(-1)).sum(1)
"""
    ),
    "dense masks": mixture(
        """
out = 0
for number, expert in enumerate(self.experts):
    out = out + expert(x) * (weights * (chosen == number)).sum(-1, keepdim=True)
return out
"""
    ),
    "dense and stacked": mixture(
        """
gates = torch.zeros_like(scores, dtype=x.dtype).scatter_(1, chosen, weights)
return torch.einsum("te,tew->tw", gates, torch.stack([expert(x) for expert in self.experts], 1))
"""
    ),
    "positive gates and a shared expert": mixture(
        """
gates = torch.zeros_like(scores, dtype=x.dtype).scatter(1, chosen, weights)
out = self.shared(x)
for number, expert in enumerate(self.experts):
    rows = (gates[:, number] > 0).nonzero().squeeze(1)
    out = out.index_add(0, rows, expert(x.index_select(0, rows)) * gates[rows, number, None])
return out
""",
        f"{GATED}\nself.shared = Expert()",
    ),
    "one choice": mixture(
        """
best, chosen = scores.softmax(-1).max(-1)
out = torch.zeros_like(x)
for number, expert in enumerate(self.experts):
    out[chosen == number] = expert(x[chosen == number])
return out * best[:, None].to(x.dtype)
""",
        "self.experts = nn.ModuleList(nn.Linear(24, 24) for _ in range(5))",
        routing="",
    ),
    "sorted and split": mixture(
        """
order = chosen.flatten().argsort()
counts = torch.zeros(5, dtype=torch.long, device=x.device).scatter_add(0, chosen.flatten(), torch.ones_like(order))
parts = x[order // 2].split(counts.tolist())
y = torch.cat([expert(part) for expert, part in zip(self.experts, parts)]) * weights.flatten()[order, None]
return torch.zeros_like(x).scatter_add(0, (order // 2)[:, None].expand(-1, 24), y)
"""
    ),
    "interleaved columns and biases": mixture(
        """
out = torch.zeros_like(x)
for number in range(5):
    rows, slots = (chosen == number).nonzero(as_tuple=True)
    both = x[rows] @ self.first[number] + self.first_bias[number]
    gate, up = both[..., ::2].clamp(max=1.0), both[..., 1::2].clamp(-1.0, 1.0)
    y = ((up + 1) * gate * (1.702 * gate).sigmoid()) @ self.last[number] + self.last_bias[number]
    out[rows] += y * weights[rows, slots, None]
return out
""",
        """
self.first, self.first_bias = nn.Parameter(torch.randn(5, 24, 80) / 5), nn.Parameter(torch.randn(5, 80))
self.last, self.last_bias = nn.Parameter(torch.randn(5, 40, 24) / 6), nn.Parameter(torch.randn(5, 24))
""",
    ),
    "a sum through a view": mixture(
        """
out = x.new_zeros(1, 37, 24)
flat = out.view(-1, 24)
for number, expert in enumerate(self.experts):
    rows, slots = torch.where(chosen == number)
    flat.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
return out
"""
    ),
    "given choices, of which some are none": mixture(
        WHERE,
        routing="",
        inputs="torch.randn(37, 24), torch.randint(-1, 6, (37, 3)), torch.randn(37, 3)",
        signature="x, chosen, weights",
    ),
    "counts that NumPy reads": mixture(
        """
order, start, parts = chosen.flatten().argsort(), 0, []
rows = x[order // 2]
for number, end in enumerate(chosen.flatten().bincount(minlength=5).numpy().cumsum()):
    parts.append(self.experts[number](rows[start:end]))
    start = end
parts = torch.cat(parts)
y = torch.empty_like(parts)
y[order] = parts
return (y.view(37, 2, -1) * weights[..., None]).sum(1)
"""
    ),
    "a weight before the last projection": mixture(
        """
out = torch.zeros_like(x)
for number in range(5):
    rows, slots = torch.where(chosen == number)
    y = F.glu(F.linear(x[rows], self.first[number])) * weights[rows, slots, None]
    out.index_add_(0, rows, F.linear(y, self.last[number]))
return out
""",
        STACKED,
    ),
    "any gate over a threshold": mixture(
        """
gates, out = scores.sigmoid().to(x.dtype), torch.zeros_like(x)
for number, expert in enumerate(self.experts):
    mask = gates[:, number] > 0.6
    out[mask] += expert(x[mask]) * gates[mask, number, None]
return out
""",
        routing="",
    ),
    "gathered weights": mixture(
        """
gate, up = torch.einsum("tw,tsow->tso", x, self.first[chosen - 5]).chunk(2, -1)
y = torch.bmm((F.silu(gate) * up).view(-1, 1, 40), self.last[chosen.flatten()].mT)
return (y.view(37, 2, 24) * weights[..., None]).sum(1)
""",
        STACKED,
    ),
    "norms, three layers and a residual": mixture(
        WHERE.replace("expert(x[rows])", "((own := x[rows]) + expert(own))"),
        """
self.experts = nn.ModuleList(
    nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 8), nn.Tanh(), nn.Linear(8, 24))
    for _ in range(5)
)
""",
    ),
    "a capacity": mixture(WHERE.replace(ADD, f"    rows, slots = rows[:13], slots[:13]\n{ADD}")),
    "first choices first, and weighted inputs": mixture(
        """
out = torch.zeros_like(x)
for number, expert in enumerate(self.experts):
    slots, rows = (chosen.T == number).nonzero()[:13].unbind(1)
    out.index_add_(0, rows, expert(x[rows] * weights[rows, slots, None]))
return out
"""
    ),
    "einsums, listed rows and gates that are their own mask": mixture(
        """
gates, out = scores.sigmoid().where(scores > 0.5, 0.0).to(x.dtype), torch.zeros_like(x)
for number in range(5):
    rows = gates[:, number].nonzero()[:, 0].tolist()
    both = torch.einsum("hw,tw->th", self.first[number], x[rows]).view(-1, 40, 2)
    y = torch.einsum("th,hw->tw", both[..., 1].relu() * both[..., 0], self.last[number].T)
    out[rows] += y * gates[rows, number, None]
return out
""",
        STACKED,
        routing="",
    ),
    "counts as Python's integers": mixture(
        """
order, out, start = chosen.flatten().argsort(), torch.zeros_like(x), 0
for number, expert in enumerate(self.experts):
    count = int((chosen == number).sum())
    own, start = order[start : start + count], start + count
    out.index_add_(0, own // 2, expert(x[own // 2]) * weights.flatten()[own, None])
return out
"""
    ),
    "a layer at a time": mixture(
        """
numbers, order = chosen.flatten().sort()
counts, y = numbers.bincount(minlength=5).tolist(), x[order // 2]
gate, up = torch.cat([F.linear(*each) for each in zip(y.split(counts), self.first)]).chunk(2, -1)
y = torch.cat([F.linear(*each) for each in zip((F.silu(gate) * up).split(counts), self.last)])
return torch.zeros_like(x).index_add(0, order // 2, y * weights.flatten()[order, None])
""",
        STACKED,
    ),
    "two layers": mixture(
        """
for experts in (self.experts, self.more):
    weights, chosen = (scores + x[:, :5].sign() * 100).sigmoid().add(scores).topk(2)
    out = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        rows, slots = torch.where(chosen == number)
        out.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None].to(x.dtype))
    x = x + out
return x
""",
        f"{GATED}\nself.more = nn.ModuleList(Expert(True) for _ in range(5))",
        routing="",
    ),
}

NOT_MIXTURES = {
    "room for the last tokens": mixture(WHERE.replace(ADD, f"    rows, slots = rows[-30:], slots[-30:]\n{ADD}")),
    "a mean over tokens": mixture(WHERE.replace("expert(x[rows])", "expert(x[rows] - x[rows].mean(0, True))")),
    "the wrong slot's weight": mixture(WHERE.replace("weights[rows, slots,", "weights[rows, 1 - slots,")),
    "a factor for each expert": mixture(WHERE.replace("expert(x[rows])", "expert(x[rows]) * (number + 1)")),
    "a threshold": mixture(WHERE.replace("chosen == number", "(chosen == number) & (weights > 0.3)")),
    "other rows": mixture(WHERE.replace("x[rows]", "x[36 - rows]")),
    "experts of two kinds": mixture(WHERE, f"{GATED}\nself.experts[3] = Expert(True)"),
}
