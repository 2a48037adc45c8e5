"""A run's tokenizer, and the embeddings of the tokens that the run adds to it."""

import logging
from dataclasses import dataclass

import torch
import transformers
from transformers import PreTrainedModel

from conf.schema import Config
from data.errors import UserError
from data.tokens.endings import stop_token_ids
from data.tokens.tokenizer import Tokenizer
from trainers.models.files import check_context, policy_files, reference_files, trains_policy
from trainers.models.structure import is_reward_model, name_of
from trainers.runtime.sharding import whole

log = logging.getLogger("preftune")

_UNTRAINED = 0.08  # of the usual distance between rows. SmolLM2's stop token has 0.15, and its unused ones under 0.02.


@dataclass
class Vocabulary:
    """The tokenizer, and what it was before this run added to it."""

    tokenizer: Tokenizer
    size: int
    eos: int
    stops: tuple[int, ...] = ()  # those of the model's generation config


def load_vocabulary(config: Config) -> Vocabulary:
    """The policy's tokenizer, after every check of the policy and the reference that needs no weights."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # what matters in its loading reports is checked here
    policy, reference = policy_files(config), reference_files(config)
    max_length = 0 if "data.max_length" in config.auto else config.data.max_length  # one that is chosen will fit
    check_context(policy, policy.config(), max_length)
    for files in (policy, reference) if config.task != "inspect" else ():
        files.base().loaded_kind(config.model.quantization, trains=files == policy and trains_policy(config))
    tokenizer = policy.tokenizer()
    if tokenizer.eos_token_id is None:
        raise UserError(f"The tokenizer of {policy.path} has no end token. Name a causal language model.")
    if reference != policy:
        check_context(reference, reference.config(), max_length)
        theirs = reference.tokenizer().get_vocab()
        # A base model may lack the markers that a chat template added later. It gains them as the policy did.
        added = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special and n >= len(theirs)}
        if theirs != {token: number for token, number in tokenizer.get_vocab().items() if number not in added}:
            raise UserError(
                f"model.reference={reference.path} has another vocabulary ({len(theirs):,} tokens) than "
                f"{policy.path} ({len(tokenizer):,}), so its scores would be of other text. "
                "Name a reference with the same tokenizer."
            )
    # A reward model is saved without a generation config, so its replies end as the tokenizer alone says.
    stops = () if config.mode.name == "reward" else policy.stop_ids()
    vocabulary = Vocabulary(tokenizer, len(tokenizer), tokenizer.eos_token_id, stops)
    if config.mode.name == "reward" and config.task != "eval" and tokenizer.pad_token in (None, tokenizer.eos_token):
        # transformers reads a classifier at its last token that is not padding, which must be the end token.
        tokenizer.add_special_tokens({"pad_token": "<|reward_pad|>"})
    return vocabulary


@torch.no_grad()
def add_embeddings(model: PreTrainedModel, known: int, wanted: int, stop_like: tuple[int, int]) -> None:
    """Add rows for the tokens from `known` to `wanted`, the same on every load and device: the mean of the others.

    `stop_like` is (new stop token, old EOS). The first is predicted like the second from the start.
    """
    if wanted <= known:
        return
    if wanted > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(wanted, mean_resizing=False)
    if model.get_input_embeddings().weight.is_meta:
        return
    head = model.get_output_embeddings()
    outputs = [weight for weight in (head.weight, head.bias) if weight is not None] if head else []
    for weight in (model.get_input_embeddings().weight, *outputs):
        weight[known:wanted] = weight[:known].cpu().mean(0, dtype=torch.float32)
    for weight in outputs if stop_like[0] >= known else []:
        weight[stop_like[0]] = weight[stop_like[1]]


@torch.no_grad()
def warn_of_untrained_stops(model: PreTrainedModel, tokenizer: Tokenizer) -> None:
    """Warn if a frozen head has never learned a stop token, as a base model's has not learned its template's.

    The row of such a token is next to zero, to the mean or to that of another unused token.
    """
    head = model.get_output_embeddings()
    if is_reward_model(model) or any(weight.requires_grad for weight in head.parameters()):
        return
    rows = whole(head.weight)
    marks = [rows.new_zeros(1, rows.shape[1]), rows.mean(0, keepdim=True)]
    for token in stop_token_ids(tokenizer):
        distances = torch.cat([(part - rows[token]).norm(dim=1) for part in (*rows.split(4096), *marks)]).float()
        if distances.kthvalue(2).values < _UNTRAINED * distances.median():
            log.warning(
                f"The model seems never to have learned the stop token {tokenizer.decode([token])!r}, and LoRA leaves "
                "its head frozen, so replies that end in it will not learn to stop. Name the head among "
                f"model.lora.targets, as in [q_proj,v_proj,{name_of(head, model)}], or set model.lora.rank=0."
            )
