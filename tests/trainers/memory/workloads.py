"""Workloads of models without weights, on named GPUs."""

from functools import cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import configure
from trainers.memory.devices import named_gpus
from trainers.memory.estimate import Workload
from trainers.memory.lengths import Lengths
from trainers.memory.shapes import ModelShape


@cache
def empty_model(family):
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
    sizes |= {"lfm2": {"full_attn_idxs": [2, 5]}, "qwen3": {"num_key_value_heads": 8}}.get(family, {})
    with torch.device("meta"):
        config = AutoConfig.for_model(family, **sizes, vocab_size=151_936, tie_word_embeddings=True)
        return AutoModelForCausalLM.from_config(config)


@cache
def shape_of(family):
    """Of about 0.6B weights. That of qwen3 is Qwen3-0.6B's."""
    return ModelShape.of(empty_model(family), torch.bfloat16, "cuda")


def workload_of(*settings, family="llama", gpus=1, gb=80, is_ampere=True, lengths=None, **fields):
    """Eight steps, by default on pairs with 256 tokens in the prompt and in each completion."""
    lengths = lengths or Lengths.alike(256, 256, 2, 64)
    return Workload(configure(*settings), shape_of(family), named_gpus(gpus, gb, is_ampere), lengths, 8, **fields)
