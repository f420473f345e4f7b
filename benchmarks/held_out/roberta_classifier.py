"""A text classifier in bf16, on a padded batch."""

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.RobertaConfig(
            vocab_size=20_011,
            hidden_size=512,
            num_hidden_layers=4,
            num_attention_heads=8,
            intermediate_size=2048,
            num_labels=5,
        )
        self.net = transformers.RobertaForSequenceClassification(config).to(torch.bfloat16)
        self.eval()

    def forward(self, tokens, mask):
        return self.net(tokens, attention_mask=mask).logits


def get_inputs():
    mask = (torch.arange(93) < torch.randint(15, 94, (27, 1))).long()
    return [torch.randint(3, 20_011, (27, 93)).where(mask.bool(), 1), mask]


def get_init_inputs():
    return []
