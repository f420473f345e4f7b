"""A causal text encoder in fp16, with a sigmoid GELU."""

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.CLIPTextConfig(num_hidden_layers=4)
        self.net = transformers.CLIPTextModel(config).half()
        self.eval()

    def forward(self, tokens):
        return self.net(tokens).last_hidden_state


def get_inputs():
    return [torch.randint(49_000, (21, 77))]


def get_init_inputs():
    return []
