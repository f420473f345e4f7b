"""Two Llama layers and a head of 128,256 words in bf16, on 4,096 tokens. It returns the loss."""

import torch
import torch.nn as nn
from transformers import LlamaConfig, LlamaForCausalLM


class Model(nn.Module):
    def __init__(self, width, layers, words):
        super().__init__()
        config = LlamaConfig(
            vocab_size=words,
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=layers,
            num_attention_heads=width // 64,
            num_key_value_heads=width // 256,
            tie_word_embeddings=True,
            use_cache=False,
        )
        self.llama = LlamaForCausalLM(config).to(torch.bfloat16)

    def forward(self, tokens, labels):
        return self.llama(input_ids=tokens, labels=labels).loss


def get_inputs():
    return [torch.randint(128256, (4, 1024)) for _ in range(2)]


def get_init_inputs():
    return [2048, 2, 128256]
