"""A small image classifier in fp16, with a distillation token."""

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.DeiTConfig(
            hidden_size=192, num_hidden_layers=6, num_attention_heads=3, intermediate_size=768, num_labels=1000
        )
        self.net = transformers.DeiTForImageClassification(config).half()
        self.eval()

    def forward(self, pixels):
        return self.net(pixels).logits


def get_inputs():
    return [torch.randn(19, 3, 224, 224, dtype=torch.float16)]


def get_init_inputs():
    return []
