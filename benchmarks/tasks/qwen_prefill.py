"""A whole decoder in bf16, on a prompt."""

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.Qwen3Config(
            vocab_size=8000,
            hidden_size=1024,
            intermediate_size=3072,
            num_hidden_layers=4,
            num_attention_heads=16,
            num_key_value_heads=8,
            head_dim=128,
            use_cache=False,
        )
        self.net = transformers.Qwen3Model(config).to(torch.bfloat16)
        self.eval()

    def forward(self, tokens):
        return self.net(tokens).last_hidden_state


def get_inputs():
    return [torch.randint(8000, (2, 700))]


def get_init_inputs():
    return []
