"""The model stage: the tokenizer, the policy and the reference's scores."""

import gc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from conf.schema import Config
from data.chat import stop_token_ids
from data.errors import UserError
from data.examples import Example
from pipeline.console import progress
from trainers.models import ModelFiles, add_embeddings, check_context
from trainers.passes import Passes
from trainers.probe import choose_layout
from trainers.ranks import Ranks
from trainers.reference import Reference, score_reference
from trainers.scorer import Scorer, checkpoint_blocks

_MICRO_TOKENS = {"cpu": 1024, "gpu": 8192}


@dataclass
class Vocabulary:
    """The tokenizer, and what it was before a chat template added to it."""

    tokenizer: Any
    size: int
    eos: int


def policy_files(config: Config) -> ModelFiles:
    model = config.model
    return ModelFiles(model.path, "model.path", model.revision, model.trust_remote_code)


def reference_files(config: Config) -> ModelFiles:
    model = config.model
    if model.reference is None:
        return policy_files(config)
    return ModelFiles(model.reference, "model.reference", None, model.trust_remote_code)


def load_vocabulary(config: Config) -> Vocabulary:
    """Also makes every check of the policy and the reference that needs no weights."""
    transformers.logging.disable_progress_bar()
    policy, reference = policy_files(config), reference_files(config)
    check_context(policy, policy.config(), config.data.max_length)
    tokenizer = policy.tokenizer()
    if tokenizer.eos_token_id is None:
        raise UserError(f"The tokenizer of {policy.path} has no end token. Name a causal language model.")
    if reference != policy:
        check_context(reference, reference.config(), config.data.max_length)
        if (theirs := reference.tokenizer().get_vocab()) != tokenizer.get_vocab():
            raise UserError(
                f"model.reference={reference.path} has another vocabulary ({len(theirs):,} tokens) than "
                f"{policy.path} ({len(tokenizer):,}), so its scores would be of other text. "
                "Name a reference with the same tokenizer."
            )
    return Vocabulary(tokenizer, len(tokenizer), tokenizer.eos_token_id)


def compute_precision(config: Config, device: torch.device) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    wanted = config.train.precision
    return torch.bfloat16 if wanted == "bf16" or (wanted == "auto" and has_bf16) else torch.float32


def load_model(config: Config, files: ModelFiles, vocabulary: Vocabulary, ranks: Ranks) -> Passes:
    model, tokenizer = files.weights(), vocabulary.tokenizer
    if (rows := model.get_input_embeddings().weight.shape[0]) < vocabulary.size:
        raise UserError(
            f"{files.path} has embeddings for {rows:,} tokens, but the vocabulary has {vocabulary.size:,}. "
            "Save the model together with its own tokenizer."
        )
    if len(tokenizer) > vocabulary.size:
        add_embeddings(model, vocabulary.size, len(tokenizer), (tokenizer.eos_token_id, vocabulary.eos))
    scorer = Scorer(model.to(ranks.device), compute_precision(config, ranks.device))
    choose_layout(scorer, config.train.layout, config.data.max_length)
    if config.train.gradient_checkpointing:
        checkpoint_blocks(model)
    micro_tokens = config.train.micro_tokens or _MICRO_TOKENS["cpu" if ranks.device.type == "cpu" else "gpu"]
    return Passes(scorer, ranks, micro_tokens)


def reference_scores(config: Config, passes: Passes, batches: Iterable[Sequence[Example]], count: int) -> Reference:
    with progress("Reference", count) as bar:
        return score_reference(passes, batches, Path(config.cache_dir).expanduser(), bar)


def free_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def stop_ids(model: Any, vocabulary: Vocabulary) -> list[int]:
    """The tokenizer's and the template's stop tokens, and those that the model itself lists."""
    own = model.generation_config.eos_token_id
    listed = own if isinstance(own, list) else [] if own is None else [own]
    return list(dict.fromkeys([*stop_token_ids(vocabulary.tokenizer), vocabulary.eos, *listed]))


def save_model(model: Any, vocabulary: Vocabulary, folder: Path) -> None:
    """For plain `from_pretrained`, with the stop tokens that training taught it."""
    stops = stop_ids(model, vocabulary)
    model.generation_config.eos_token_id = stops if len(stops) > 1 else stops[0]
    model.save_pretrained(folder)
    vocabulary.tokenizer.save_pretrained(folder)
