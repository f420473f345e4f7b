"""A decoder in fp16 with parallel residuals and a partial rotation, on a prompt."""

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.GPTNeoXConfig(
            vocab_size=8000,
            hidden_size=768,
            intermediate_size=3072,
            num_hidden_layers=4,
            num_attention_heads=12,
            use_cache=False,
        )
        self.net = transformers.GPTNeoXModel(config).half()
        self.eval()

    def forward(self, tokens):
        return self.net(tokens).last_hidden_state


def get_inputs():
    return [torch.randint(8000, (2, 555))]


def get_init_inputs():
    return []
