"""A live module of a library's classes: two layers of DeBERTa-v3's encoder in fp16, with disentangled attention."""

import torch
from transformers import DebertaV2Config, DebertaV2Model


def encoder_and_inputs(device: str) -> tuple[torch.nn.Module, tuple, dict]:
    torch.manual_seed(0)
    config = DebertaV2Config(
        vocab_size=128,
        hidden_size=768,
        num_hidden_layers=2,
        num_attention_heads=12,
        intermediate_size=3072,
        relative_attention=True,
        position_buckets=256,
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        pos_att_type=["p2c", "c2p"],
    )
    encoder = DebertaV2Model(config).encoder.to(device, torch.float16).eval()
    mask = (torch.arange(512) < torch.randint(384, 513, (8, 1))).long()
    return (
        encoder,
        (torch.randn(8, 512, 768).to(device, torch.float16), mask.to(device)),
        {"output_hidden_states": False},
    )
