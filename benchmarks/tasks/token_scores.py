"""The log-probability of each given token under a bf16 language-model head."""

import torch
import torch.nn as nn


class Model(nn.Module):
    def __init__(self, width, words):
        super().__init__()
        self.head = nn.Linear(width, words, bias=False).to(torch.bfloat16)
        self.eval()

    def forward(self, hidden, tokens):
        return self.head(hidden).float().log_softmax(-1).gather(-1, tokens[..., None]).squeeze(-1)


def get_inputs():
    return [4 * torch.randn(4, 900, 896, dtype=torch.bfloat16), torch.randint(100_003, (4, 900))]


def get_init_inputs():
    return [896, 100_003]
