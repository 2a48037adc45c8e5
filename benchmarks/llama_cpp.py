"""llama.cpp's batched decoding of a Llama model, as a mark for the built-in sampler."""

import json
import subprocess
from pathlib import Path

import torch
from transformers import PreTrainedModel

from benchmarks import sampling
from data.errors import UserError


def write_gguf(model: PreTrainedModel, path: Path) -> Path:
    """The weights in fp32, for timing only: the file has no vocabulary, and the rotary dimensions keep their order."""
    import gguf

    config = model.config
    if config.model_type != "llama":
        raise UserError(f"--llama-cpp needs a Llama model, and this is a {config.model_type}. Leave it out.")
    writer, names = gguf.GGUFWriter(path, "llama"), gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), weight.detach().float().cpu().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tokens_a_second(program: Path, gguf: Path, prompt: int, count: int) -> float:
    """Of `count` completions of one prompt, with the prompt's time. llama.cpp feeds random tokens, and samples none."""
    sizes = {"-npp": prompt, "-ntg": sampling.NEW_TOKENS, "-npl": count, "-t": torch.get_num_threads()}
    sizes["-c"] = prompt + count * sampling.NEW_TOKENS
    options = [str(part) for pair in sizes.items() for part in pair]
    command = [str(program), "-m", str(gguf), *options, "-pps", "--kv-unified", "--output-format", "jsonl"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return count * sampling.NEW_TOKENS / json.loads(printed[printed.index("{") :])["t"]
