"""The loss of a bf16 decoder whose norms follow its layers."""

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.Olmo2Config(
            vocab_size=50_281,
            hidden_size=768,
            intermediate_size=2304,
            num_hidden_layers=2,
            num_attention_heads=12,
            num_key_value_heads=4,
            use_cache=False,
        )
        self.net = transformers.Olmo2ForCausalLM(config).to(torch.bfloat16)
        self.eval()

    def forward(self, tokens):
        return self.net(tokens, labels=tokens).loss


def get_inputs():
    return [torch.randint(50_000, (4, 601))]


def get_init_inputs():
    return []
