"""A run's tokenizer, and the embeddings of the tokens that the run adds to it."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field

import torch
import transformers
from transformers import PreTrainedModel

from conf.schema import Config
from data.errors import UserError
from data.tokens.endings import stop_token_ids
from data.tokens.images import image_format
from data.tokens.template import Template
from data.tokens.tokenizer import Tokenizer
from trainers.models import tiny
from trainers.models.context import check_context
from trainers.models.files import ModelFiles
from trainers.models.image_cache import ImageCache
from trainers.models.roles import policy_files, reference_files, trains_policy
from trainers.models.structure import name_of
from trainers.models.token_rows import untrained


@dataclass
class Vocabulary:
    """The tokenizer, and its size and stop tokens before this run added to it."""

    tokenizer: Tokenizer
    size: int
    eos: int
    stops: tuple[int, ...] = ()  # those of the model's generation config, and of its teacher
    has_own_template: bool = True  # false once it has taken its teacher's
    has_images: bool = False  # whether the run's data have any
    image_cache: ImageCache = field(default_factory=ImageCache)


def load_vocabulary(config: Config) -> Vocabulary:
    """The policy's tokenizer, after every check of the policy and the reference that needs no weights."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # the important parts of its loading reports are checked here
    policy, reference = policy_files(config), reference_files(config)
    max_length = 0 if "data.max_length" in config.auto else config.data.max_length  # an automatic length always fits
    check_context(policy, policy.config(), max_length)
    for files in (policy, reference) if config.task != "inspect" else ():
        files.base().loaded_kind(config.model.quantization, trains=files == policy and trains_policy(config))
    tokenizer = policy.tokenizer()
    if tokenizer.eos_token_id is None:
        raise UserError(f"The tokenizer of {policy.path} has no end token. Name a causal language model.")
    if images := image_format(tokenizer):
        images.options = deepcopy(config.data.processor_options)
        if images.options:
            _ = images.processor  # it checks them, and the saved model gets them even if no row has an image
    elif config.data.processor_options or config.model.vision != "frozen":
        key = "data.processor_options" if config.data.processor_options else "model.vision"
        raise UserError(f"{key} is for vision models, and {policy.path} takes only text. Leave it out.")
    if reference != policy:
        check_context(reference, reference.config(), max_length)
        if not has_tokens_of(tokenizer, theirs := reference.tokenizer()):
            raise UserError(
                f"model.reference={reference.path} has another vocabulary ({len(theirs):,} tokens) than "
                f"{policy.path} ({len(tokenizer):,}), so its scores would be of other text. "
                "Name a reference with the same tokenizer."
            )
    # A reward model is saved without a generation config, so only the tokenizer decides how its completions end.
    stops = () if config.mode.trains_reward_model else policy.stop_ids()
    vocabulary = Vocabulary(tokenizer, len(tokenizer), tokenizer.eos_token_id, stops)
    vocabulary.image_cache.limit = config.model.image_cache_gb * 1e9
    if config.mode.trains_reward_model and config.task != "eval" and tokenizer.pad_token in (None, tokenizer.eos_token):
        # transformers reads a classifier at its last token that is not padding, which must be the end token.
        tokenizer.add_special_tokens({"pad_token": "<|reward_pad|>"})
    return vocabulary


def has_tokens_of(tokenizer: Tokenizer, other: Tokenizer) -> bool:
    """A base model may lack the markers that a chat template added later. It gains them as the policy did."""
    theirs = other.get_vocab()
    added = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special and n >= len(theirs)}
    return theirs == {token: number for token, number in tokenizer.get_vocab().items() if number not in added}


@torch.no_grad()
def add_embeddings(model: PreTrainedModel, known: int, wanted: int, stop_like: tuple[int, int]) -> None:
    """Add rows for the tokens from `known` to `wanted`. Each is the mean of the known rows, on every load and device.

    `stop_like` is (new stop token, old EOS). The head starts by predicting the new stop token like the old EOS.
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


def untrained_markers(files: ModelFiles, model: PreTrainedModel, vocabulary: Vocabulary) -> list[int]:
    """The stop tokens and the template's other markers that a head has never learned, as in many base models.

    The head is read from the model's files, so `model` may be empty, and no precision or device changes the answer.
    """
    tokenizer, head, embeddings = vocabulary.tokenizer, model.get_output_embeddings(), model.get_input_embeddings()
    added, markers = tokenizer.get_added_vocab(), Template(tokenizer).markers if tokenizer.chat_template else []
    tokens = {*stop_token_ids(tokenizer, vocabulary.stops), *(added[text] for text in markers if text in added)}
    layers = [head, *([embeddings] if head.weight is embeddings.weight else [])]
    leaves = {"lm_head", "embed_out", *(name_of(layer, model).rpartition(".")[2] for layer in layers)}
    with suppress(UserError):  # loading reports what is wrong with the files
        for name in files.tensor_files() if files.path != tiny.NAME else ():
            if name.endswith(".weight") and name.split(".")[-2] in leaves:
                table = files.tensor(name)
                if table.is_floating_point() and table.shape[1] == head.weight.shape[1]:
                    return untrained(table, sorted(token for token in tokens if token < len(table)))
    return []
