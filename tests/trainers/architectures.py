"""Tiny random models of many families. Their windows are shorter than the test sequences."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 700
_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
_GROUPED = _SMALL | {"num_key_value_heads": 2, "head_dim": 8}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}

PACKABLE = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": _SMALL,
    "llama": _GROUPED,
    "qwen2": _GROUPED | _MIXED | {"use_sliding_window": True},
    "qwen3": _GROUPED | _MIXED | {"use_sliding_window": True},
    "mistral": _GROUPED | {"sliding_window": 5},
    "gemma2": _GROUPED | _MIXED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _GROUPED | _MIXED,
    "cohere": _SMALL | {"logit_scale": 0.25},
    "granite": _SMALL | {"logits_scaling": 4.0},
    "phi": _SMALL,  # its head has a bias
}
UNPACKABLE = {
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}


def build(family, **changes):
    settings = (PACKABLE | UNPACKABLE)[family] | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, vocab_size=VOCABULARY, **settings | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    # Freshly initialised attention is nearly uniform, which would hide a wrong position or window.
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.15)
    return model
