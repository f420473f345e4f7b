"""An mLSTM's recurrence as a loop over time: a matrix memory, a normaliser and a stabiliser."""

import torch
import torch.nn.functional as F


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()

        self.eval()

    def forward(self, q, k, v, write, forget):
        batch, steps, heads, width = q.shape
        memory = q.new_zeros(batch, heads, width, width, dtype=torch.float32)
        normaliser = q.new_zeros(batch, heads, width, dtype=torch.float32)
        peak = q.new_zeros(batch, heads, dtype=torch.float32)
        write, forget, out = write.float(), F.logsigmoid(forget.float()), []
        for t in range(steps):
            query, key, value = q[:, t].float(), k[:, t].float() * width**-0.5, v[:, t].float()
            new_peak = torch.maximum(forget[:, t] + peak, write[:, t])
            kept, added = (forget[:, t] + peak - new_peak).exp(), (write[:, t] - new_peak).exp()
            memory = kept[..., None, None] * memory + added[..., None, None] * key[..., :, None] * value[..., None, :]
            normaliser = kept[..., None] * normaliser + added[..., None] * key
            peak = new_peak
            scale = torch.maximum((query * normaliser).sum(-1).abs(), (-peak).exp())
            out.append((query[..., None] * memory).sum(-2) / scale[..., None])
        return torch.stack(out, 1).to(q.dtype)


def get_inputs():
    vectors = [torch.randn(6, 45, 8, 48, dtype=torch.bfloat16) for _ in range(3)]
    return vectors + [torch.randn(6, 45, 8, dtype=torch.bfloat16) for _ in range(2)]


def get_init_inputs():
    return []
