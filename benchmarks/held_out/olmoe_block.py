"""A mixture of experts in bf16 as transformers writes it, with its router."""

import torch
import transformers
from transformers.models.olmoe.modeling_olmoe import OlmoeSparseMoeBlock


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.OlmoeConfig(hidden_size=768, intermediate_size=448, num_experts=20, num_experts_per_tok=3)
        self.block = OlmoeSparseMoeBlock(config).to(torch.bfloat16)
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=0.03)
        self.eval()

    def forward(self, hidden):
        return self.block(hidden)


def get_inputs():
    return [torch.randn(3, 437, 768, dtype=torch.bfloat16)]


def get_init_inputs():
    return []
