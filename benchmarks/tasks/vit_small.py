"""A vision transformer in bf16."""

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.ViTConfig(
            hidden_size=384, num_hidden_layers=6, num_attention_heads=6, intermediate_size=1536
        )
        self.net = transformers.ViTModel(config, add_pooling_layer=False).to(torch.bfloat16)
        self.eval()

    def forward(self, pixels):
        return self.net(pixels).last_hidden_state


def get_inputs():
    return [torch.randn(24, 3, 224, 224, dtype=torch.bfloat16)]


def get_init_inputs():
    return []
