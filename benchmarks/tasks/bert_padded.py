"""A sentence encoder in fp16, on a padded batch."""

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.BertConfig(
            hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
        )
        self.net = transformers.BertModel(config, add_pooling_layer=False).half()
        self.eval()

    def forward(self, tokens, mask):
        hidden = self.net(tokens, attention_mask=mask).last_hidden_state
        weights = mask[..., None].to(hidden.dtype)
        return (hidden * weights).sum(1) / weights.sum(1)


def get_inputs():
    lengths = torch.randint(20, 121, (32, 1))
    return [torch.randint(30000, (32, 120)), (torch.arange(120) < lengths).long()]


def get_init_inputs():
    return []
