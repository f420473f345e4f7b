"""A decoder in bf16 whose projections are stored fused, on a prompt."""

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.Phi3Config(
            vocab_size=8000,
            hidden_size=1152,
            intermediate_size=3200,
            num_hidden_layers=3,
            num_attention_heads=12,
            pad_token_id=0,
            bos_token_id=1,
            eos_token_id=2,
            use_cache=False,
        )
        self.net = transformers.Phi3Model(config).to(torch.bfloat16)
        self.eval()

    def forward(self, tokens):
        return self.net(tokens).last_hidden_state


def get_inputs():
    return [torch.randint(8000, (3, 411))]


def get_init_inputs():
    return []
