"""Made-up models and pairs: random weights in well-known shapes, and HH's lengths."""

import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.rows import write_rows

# Width, feed-forward width, layers, heads, key heads and vocabulary.
SHAPES = {
    "random-tiny": (64, 128, 2, 4, 2, 2_000),
    "random-small": (256, 768, 6, 4, 2, 4_096),
    "random-0.5b": (896, 4864, 24, 14, 2, 151_936),  # Qwen2.5's
    "random-0.6b": (1024, 3072, 28, 16, 8, 151_936),  # Qwen3's
    "random-1b": (2048, 8192, 16, 32, 8, 128_256),  # Llama 3.2's
    "random-1.5b": (1536, 8960, 28, 12, 2, 151_936),  # Qwen2.5's
    "random-8b": (4096, 14336, 32, 32, 8, 128_256),  # Llama 3.1's, with a tied head
    "random-hybrid-tiny": (64, 128, 4, 2, 1, 2_000),
    "random-hybrid-0.8b": (1024, 3584, 24, 8, 2, 248_320),  # Qwen3.5's
}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HYBRID = "random-qwen3.5"  # the only one that downloads anything: SmolLM2's tokenizer
MODELS = (*SHAPES, HYBRID)
_CONTEXT = 32768
# The median and the standard deviation of the logarithm, in tokens.
_PROMPT, _REPLY = (80, 0.9), (30, 0.9)
# One token each in real tokenizers too.
_TEXT = "the of and to a in is you that it for on with as can are this be have not or what how time day way people"
_WORDS = _TEXT.split()


def _hybrid(head_size: int, delta_heads: int, delta_size: int) -> dict[str, Any]:
    """Qwen3.5, with three delta nets to each layer of attention."""
    settings = {"model_type": "qwen3_5_text", "head_dim": head_size, "full_attention_interval": 4}
    settings |= {"linear_num_key_heads": delta_heads, "linear_num_value_heads": delta_heads}
    return settings | {"linear_key_head_dim": delta_size, "linear_value_head_dim": delta_size}


# The settings of the models that are no Llamas.
_FAMILIES = {
    "random-0.6b": {"model_type": "qwen3", "head_dim": 128},
    "random-hybrid-tiny": _hybrid(32, 2, 16),
    "random-hybrid-0.8b": _hybrid(256, 16, 128),
    HYBRID: _hybrid(256, 8, 128),
}


def model_path(name: str, folder: Path) -> str:
    """What --model stands for: a hub id, a folder's absolute path, or a made-up model, which is written to `folder`."""
    if name in MODELS:
        return str(write_model(name, folder))
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def write_model(name: str, folder: Path, device: str = "cpu") -> Path:
    if name == HYBRID:  # Qwen3.5-0.8B at half its width and a third of its depth
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
        shape: Sequence[int] = (512, 1792, 8, 4, 1, len(tokenizer))
    else:
        shape = SHAPES[name]
        tokenizer = _tokenizer(shape[5])
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(_config(name, shape, tokenizer), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder


def _config(name: str, shape: Sequence[int], tokenizer: Any) -> Any:
    names = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    settings: dict[str, Any] = dict(zip([*names, "vocab_size"], shape, strict=True))
    settings |= {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    settings |= {"max_position_embeddings": _CONTEXT, "tie_word_embeddings": True}
    return AutoConfig.for_model(**settings | _FAMILIES.get(name, {"model_type": "llama"}))


def _tokenizer(vocabulary: int) -> Any:
    words = ["<pad>", "<end>", *_WORDS, *(f"w{number}" for number in range(2 + len(_WORDS), vocabulary))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")


def long_targets(count: int, tokens: int) -> list[dict[str, str]]:
    """Rows of about this many tokens, of which the last quarter is the completion."""
    rng = random.Random(0)
    return [{"prompt": _text(rng, tokens * 3 // 4), "completion": _text(rng, tokens // 4)} for _ in range(count)]


def _text(rng: random.Random, words: int) -> str:
    return "".join(f" {rng.choice(_WORDS)}" for _ in range(words))


def write_pairs(path: Path, count: int, scale: float = 1.0) -> Path:
    """`scale` multiplies the lengths."""
    rng = random.Random(0)

    def text(median: int, spread: float) -> str:
        return _text(rng, math.ceil(scale * rng.lognormvariate(math.log(median), spread)))

    rows = ({"prompt": text(*_PROMPT), "chosen": text(*_REPLY), "rejected": text(*_REPLY)} for _ in range(count))
    return write_rows(path, rows)
