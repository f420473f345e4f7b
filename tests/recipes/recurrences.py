"""Loops over time, in the ways that people write them."""

from tests.synth.modules import task

CHANNELS = "torch.randn(2, 11, 20), torch.randn(2, 11, 20)"
SELECTIVE = f"{CHANNELS}, torch.randn(2, 11, 6), torch.randn(2, 11, 6)"
HEADS = ", ".join(f"torch.randn(2, 3, 9, {width})" for width in (8, 8, 12, 8))
RATES = "self.rates, self.skip = nn.Parameter(torch.rand(20, 6)), nn.Parameter(torch.randn(20))"


def on_channels(forward, init=""):
    return task(forward, CHANNELS, init, "x, g")


def on_heads(forward, init=""):
    return task(forward, HEADS, init, "q, k, v, g")


SCANS = {
    "selective": task(
        """
        step, h = F.softplus(step), x.new_zeros(x.shape[0], 20, 6)
        decay, out = -self.rates.exp(), []
        for t in range(x.shape[1]):
            h = (step[:, t, :, None] * decay).exp() * h + (step[:, t] * x[:, t])[..., None] * write[:, t, None]
            out.append((h * read[:, t, None]).sum(-1))
        return torch.stack(out, 1) + x * self.skip
        """,
        SELECTIVE,
        RATES,
        "x, step, write, read",
    ),
    "discretised ahead, with time last": task(
        """
        x, step = x.transpose(1, 2), F.softplus(step).transpose(1, 2)
        a = torch.exp(-self.rates.exp()[None, :, None, :] * step[:, :, :, None])
        b = step[:, :, :, None] * write[:, None, :, :] * x[:, :, :, None]
        h, out = torch.zeros(2, 20, 6, device=x.device, dtype=x.dtype), []
        for t in range(11):
            h = a[:, :, t, :] * h + b[:, :, t, :]
            out.append(torch.matmul(h, read[:, t, :].unsqueeze(-1))[:, :, 0])
        return (torch.stack(out, dim=-1) + x * self.skip[None, :, None]) * F.silu(step), h
        """,
        SELECTIVE,
        RATES,
        "x, step, write, read",
    ),
    "states stacked, then read": task(
        """
        a = torch.einsum("btd,dn->btdn", step.sigmoid(), -self.rates.exp()).exp()
        b = torch.einsum("btd,btn,btd->btdn", step, write, x)
        h, states = 0, []
        for a_t, b_t in zip(a.unbind(1), b.unbind(1)):
            h = a_t * h + b_t
            states.append(h)
        return (torch.stack(states, 1) @ read.unsqueeze(-1)).squeeze(3)
        """,
        SELECTIVE,
        RATES,
        "x, step, write, read",
    ),
    "gated linear attention": on_heads(
        """
        state, out = q.new_zeros(2, 3, 8, 12), torch.zeros_like(v)
        for t in range(9):
            state = state * g[:, :, t].sigmoid()[..., None] + torch.einsum("bhk,bhv->bhkv", k[:, :, t], v[:, :, t])
            out[:, :, t] = torch.einsum("bhk,bhkv->bhv", q[:, :, t] * 8**-0.5, state)
        return out.transpose(1, 2).reshape(2, 9, 36), state
        """
    ),
    "the delta rule": on_heads(
        """
        k, state, out = F.normalize(k, dim=-1), self.start.expand(2, -1, -1, -1), []
        for t in range(9):
            k_t, beta = k[:, :, t : t + 1], g[:, :, t, :1, None].sigmoid()
            state = state * F.logsigmoid(g[:, :, t, 1])[..., None, None].exp()
            state = state + k_t.transpose(-1, -2) @ (beta * (v[:, :, t : t + 1] - k_t @ state))
            out.append(q[:, :, t : t + 1] @ state)
        return torch.cat(out, 2)
        """,
        "self.start = nn.Parameter(torch.randn(3, 8, 12))",
    ),
    "a read before the update, with a bonus": on_heads(
        """
        q, k, v, g = (each.flatten(0, 1) for each in (q, k, v, (-g.exp()).exp()))
        state, out = q.new_zeros(6, 8, 12), v.new_empty(9, 6, 12)
        for t in range(9):
            pair = torch.bmm(k[:, t, :, None], v[:, t, None, :])
            out[t] = torch.bmm(q[:, t, None], state + self.bonus[:, None] * pair).squeeze(1)
            state = g[:, t, :, None] * state + pair
        return out
        """,
        "self.bonus = nn.Parameter(torch.randn(8))",
    ),
    "a normaliser": on_heads(
        """
        q, k = F.elu(q) + 1, F.elu(k) + 1
        state, total, out = q.new_zeros(2, 3, 12, 8), q.new_zeros(2, 3, 8), []
        for t in range(9):
            state, total = state + v[:, :, t, :, None] * k[:, :, t, None], total + k[:, :, t]
            mass = (total * q[:, :, t]).sum(-1, keepdim=True)
            out.append((state * q[:, :, t, None]).sum(-1) / torch.maximum(mass, torch.ones_like(mass)))
        return torch.stack(out, 2), total
        """
    ),
    "a normalised state": on_heads(
        """
        state, out = q.new_ones(2, 3, 8, 12), []
        for t in range(9):
            state = state + k[:, :, t, :, None] * v[:, :, t, None]
            state = state * state.square().mean((-1, -2), keepdim=True).rsqrt()
            out.append(state.amax(-2))
        return torch.stack(out)
        """
    ),
    "shared keys, and heads merged in each step": task(
        """
        k, state, out = k.repeat_interleave(2, 2), v.new_zeros(2, 4, 5, 8), []
        for t in range(7):
            state = 0.9 * state + v[:, t].view(2, 4, 5, 1) * k[:, t, :, None]
            out.append((state * k[:, t, :, None]).sum(-1).reshape(2, 20))
        return torch.stack(out, 1) * v
        """,
        "torch.randn(2, 7, 2, 8), torch.randn(2, 7, 20)",
        signature="k, v",
    ),
    "three states, kept stable": on_channels(
        """
        out, top = torch.zeros_like(x), torch.zeros_like(x[:, 0]) - 1e38
        num, den, decay = torch.zeros_like(x[:, 0]), torch.zeros_like(x[:, 0]), -self.decay.exp()
        for t in range(11):
            peak = torch.maximum(top, g[:, t] + self.first)
            old, new = torch.exp(top - peak), torch.exp(g[:, t] + self.first - peak)
            out[:, t] = (old * num + new * x[:, t]) / (old * den + new)
            peak = torch.maximum(top + decay, g[:, t])
            old, new = torch.exp(top + decay - peak), torch.exp(g[:, t] - peak)
            num, den, top = old * num + new * x[:, t], old * den + new, peak
        return out, num, den, top
        """,
        "self.decay, self.first = nn.Parameter(torch.randn(20)), nn.Parameter(torch.randn(20))",
    ),
    "a gated recurrent unit with resets": on_channels(
        """
        a = torch.exp(-8 * F.softplus(self.rate) * g.sigmoid())
        b, a = x * (1 - a * a).sqrt(), a * ~(x[..., :1] > 1)
        h, out = x.new_zeros(2, 20), torch.empty_like(x)
        for t in range(11):
            h.mul_(a[:, t]).add_(b[:, t])
            out[:, t, :] = h
        return out, h
        """,
        "self.rate = nn.Parameter(torch.randn(20))",
    ),
    "both directions": on_channels(
        """
        ahead, behind, h, back = [], [], 0, x.new_zeros(2, 20)
        for t in range(11):
            h = g[:, t].sigmoid() * h + x[:, t]
            ahead.append(h)
        for t in reversed(range(11)):
            back = (g[:, t].sigmoid() * back + x[:, t]).tanh()
            behind.append(back)
        return torch.stack(ahead, 1), torch.stack(behind, 1).flip(1), torch.stack(behind[::-1], 2)
        """
    ),
    "only the last state": on_channels(
        """
        h = x.new_zeros(2, 1, 20)
        for x_t, g_t in zip(x.split(1, 1), g.split(1, 1)):
            h = torch.where(g_t > 0, h * self.decay, h) + x_t
        return h
        """,
        "self.decay = nn.Parameter(torch.rand(20))",
    ),
    "a factor for each step, and lengths": on_channels(
        """
        lengths, h, out = (g[:, :, 0] > -1).sum(1), x.new_zeros(2, 20), []
        for t in range(11):
            h = torch.where((t < lengths)[:, None], torch.lerp(h, x[:, t], g[:, t].sigmoid()), h)
            out.append(h * self.decay**t / (1 - 0.9 ** (t + 1)))
        return torch.stack(out, 1)
        """,
        "self.decay = nn.Parameter(torch.rand(20) + 0.5)",
    ),
    "matmuls that add, and a state of unit length": on_heads(
        """
        q, k, v = (each.flatten(0, 1) for each in (q, k, v))
        state, out = q.new_zeros(6, 12, 8), []
        for t in range(9):
            state = F.normalize(torch.baddbmm(state, v[:, t, :, None], k[:, t, None], beta=0.8), dim=-1)
            out.append(torch.linalg.vecdot(state, q[:, t, None]))
        return torch.stack(out, 1)
        """
    ),
    "a result that grows": on_channels(
        """
        h = out = x[:, :1]
        for t in range(1, 11):
            h = torch.logaddexp(h - g[:, t : t + 1].abs(), x[:, t : t + 1])
            out = torch.cat([out, h], 1)
        return out
        """
    ),
    "transitions as matrices": on_heads(
        """
        k, state = k / 4, q.new_zeros(2, 3, 8, 12)
        for t in range(9):
            k_t, rate = k[:, :, t], g[:, :, t].sigmoid()
            state = (torch.diag_embed(rate) - 0.5 * torch.einsum("bhi,bhj->bhij", q[:, :, t] / 4, k_t)) @ state
            v_t = v[:, :, t, None]
            eye = torch.eye(12, dtype=v.dtype, device=v.device)
            state = state @ (eye - rate[..., :1, None] * (v_t.mT @ v_t) * 0.04)
            state = state + k_t[..., None] * v_t
        return state
        """
    ),
    "queries that share a state": on_heads(
        """
        q, state, out = q.unflatten(-1, (2, 4)), q.new_zeros(2, 3, 4, 12), []
        for t in range(9):
            state = 0.9 * state + k[:, :, t, :4, None] * v[:, :, t, None]
            out.append(q[:, :, t] @ state)
        return torch.stack(out, 2), state
        """
    ),
    "norms of the state": on_channels(
        """
        h, out = x.new_zeros(2, 20), []
        for t in range(11):
            h = self.norm(torch.stack([h, x[:, t]]).logsumexp(0)) + h.log_softmax(1) - h.max(1, True).values
            h = F.rms_norm(h, [20]) * g[:, t].sigmoid() + h.softmax(-1) - 0.1 * h.logsumexp(-1)[:, None]
            out.append(h)
        return torch.stack(out, 1)
        """,
        "self.norm = nn.LayerNorm(20)",
    ),
    "two layers": on_channels(
        """
        for _ in range(2):
            h, out = torch.zeros_like(x[:, 0]), []
            for t in range(11):
                h = h * g[:, t].sigmoid() + x[:, t]
                out.append(h)
            x = torch.stack(out, 1).cumsum(-1)
        return x
        """
    ),
}

# The last update is dead, and with it `top + decay` of the step before.
SCANS["three states that are not returned"] = SCANS["three states, kept stable"].replace(
    "out, num, den, top\n", "out\n"
)

# These leave some calls to PyTorch, once for all steps.
PARTIAL = {
    "a first step of its own, and a lag": on_channels(
        """
        out = torch.zeros_like(x)
        out[:, 0] = x[:, 0]
        for t in range(1, 11):
            out[:, t] = g[:, t].sigmoid() * out[:, t - 1] + x[:, t] - 0.5 * x[:, t - 1]
        return out
        """
    ),
    "a sum in place": on_channels(
        """
        for t in range(1, 11):
            x[:, t] += g[:, t].sigmoid() * x[:, t - 1]
        return x * 2
        """
    ),
    "states with axes of their own": on_heads(
        """
        keys, values, out = q.new_zeros(2, 3, 8, 5), q.new_zeros(2, 3, 5, 12), []
        for t in range(9):
            kept = g[:, :, t, :5].sigmoid()
            keys = keys * kept[:, :, None] + k[:, :, t, :, None]
            values = values * kept[..., None] + v[:, :, t, None]
            out.append((q[:, :, t, None] @ keys).softmax(-1) @ values)
        return torch.cat(out, 2)
        """
    ),
    "a buffer that is updated in place": on_channels(
        """
        out = []
        for t in range(11):
            self.state.mul_(g[:, t].sigmoid()).add_(x[:, t])
            out.append(torch.cat([self.state.tanh(), x[:, t]], -1))
        return torch.stack(out, 1)
        """,
        "self.state = nn.Buffer(torch.randn(2, 20))",
    ),
    "complex numbers": task(
        """
        turn, u = torch.polar(self.rates.sigmoid(), self.rates), torch.complex(x, step)[..., None] * write[:, :, None]
        h, out = torch.zeros_like(u[:, 0]), []
        for t in range(11):
            h = turn.conj() * h * (0.6 + 0.3j) + u[:, t] - x[:, t, :, None]
            out.append(torch.einsum("bdn,dn->bd", h, (1j * self.rates).exp()))
        return torch.view_as_real(torch.stack(out, 1)), h.imag
        """,
        SELECTIVE,
        RATES,
        "x, step, write, read",
    ),
    "projections in each step": on_channels(
        """
        h, out = x.new_zeros(2, 12), []
        for t in range(11):
            gate, new = self.first(F.layer_norm(x[:, t], [20])).chunk(2, -1)
            h = (1 - gate.sigmoid()) * h + gate.sigmoid() * new * (x[:, t] * g[:, t]).sum(-1, keepdim=True)
            out.append(self.last(h).softmax(-1))
        return torch.stack(out, 1), out[3]
        """,
        "self.first, self.last = nn.Linear(20, 24), nn.Linear(12, 7)",
    ),
}

NOT_SCANS = {
    "a matrix on the state": on_channels(
        """
        h = x.new_zeros(2, 20)
        for t in range(11):
            h = (h[:, :, None] * self.matrix).sum(1).sin() + x[:, t]
        return h
        """,
        "self.matrix = nn.Parameter(torch.randn(20, 20))",
    ),
    "a state that is transposed": task(
        "h = x[0]\nfor t in range(1, 9):\n    h = h.T * 0.5 + x[t]\nreturn h", "torch.randn(9, 6, 6)"
    ),
    "a view that sees a later write": on_channels(
        """
        h = x.clone()
        for t in range(1, 11):
            seen = h[:, t].unsqueeze(-1)
            h[:, t] += h[:, t - 1]
            h[:, t] *= seen[..., 0].sigmoid()
        return h
        """
    ),
    "no state": on_channels("return torch.stack([(x[:, t] * g[:, t]).exp() for t in range(11)])"),
}
