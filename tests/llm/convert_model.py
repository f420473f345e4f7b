"""Downloads a SmolLM2 model and writes it as an 8-bit GGUF file for llama.cpp: `convert_model.py NAME OUT`."""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 - teaches numpy the bfloat16 of the weights
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

EIGHT_BITS = gguf.GGMLQuantizationType.Q8_0


def add_architecture(writer, config):
    heads = config["num_attention_heads"]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def add_tokenizer(writer, config, tokenizer, chat_template):
    tokens = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    merges = [" ".join(merge) if isinstance(merge, list) else merge for merge in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([tokens[number] for number in range(len(tokens))])
    writer.add_token_types(kinds)
    writer.add_token_merges(merges)
    writer.add_add_bos_token(False)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(chat_template)


def with_rotary_pairs_adjacent(weight, head_size):
    """Transformers rotates row i of a head with row i + half, and llama.cpp rotates neighbours."""
    order = np.arange(len(weight)).reshape(-1, 2, head_size // 2).transpose(0, 2, 1)
    return weight[order.ravel()]


def add_weights(writer, config, weights):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in weights.items():
        weight = stored.astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = with_rotary_pairs_adjacent(weight, config["hidden_size"] // config["num_attention_heads"])
        new_name = names.get_name(name.removesuffix(".weight")) + ".weight"
        if weight.ndim == 2:
            writer.add_tensor(new_name, gguf.quants.quantize(weight, EIGHT_BITS), raw_dtype=EIGHT_BITS)
        else:
            writer.add_tensor(new_name, weight)


def convert(model, out):
    partial = out.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    with tempfile.TemporaryDirectory() as folder:

        def fetch(name):
            return Path(hf_hub_download(model, name, local_dir=folder))

        def read(name):
            return json.loads(fetch(f"{name}.json").read_bytes())

        config = read("config")
        add_architecture(writer, config)
        add_tokenizer(writer, config, read("tokenizer"), read("tokenizer_config")["chat_template"])
        add_weights(writer, config, load_file(fetch("model.safetensors")))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(out)


if __name__ == "__main__":
    convert(sys.argv[1], Path(sys.argv[2]))
