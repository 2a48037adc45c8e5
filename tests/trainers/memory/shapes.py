"""Folders that hold nothing but a published model's config."""

from transformers import AutoConfig

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_8B |= {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072, "dtype": "bfloat16"}
WEIGHTS_8B = 8_030_261_248


def write_config(folder, family="llama", **changes):
    AutoConfig.for_model(family, **LLAMA_8B | changes).save_pretrained(folder)
    return f"model.path={folder}"
