"""Encodes a prompt and a completion for a classifier, in the format that the classifier was trained on.

A model from `mode=reward` uses the training encoder. Any other model gets the format that model cards of its kind show.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import repeat
from typing import Any

from transformers import PreTrainedConfig

from conf.schema import Data
from data import migrate
from data.corpus.rendering import Rendering
from data.images import MARK, digests_in, replace_marks
from data.layouts.turns import ASSISTANT, transcript, turn
from data.records import Record
from data.storage import user_path
from data.tokens.completion_text import Reasoning, markers_of
from data.tokens.encoder import Encoder
from data.tokens.images import image_format
from data.tokens.template import MARKER, Template
from trainers.models import tiny
from trainers.models.builder import CHAT_SETTING, QUESTIONS_SETTING
from trainers.models.context import context_length
from trainers.models.files import ModelFiles, has_score_head

_CROSS_ENCODER_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")


@dataclass
class Encoded:
    ids: list[int]
    is_truncated: bool
    types: list[int] | None = None  # for a text pair, the token type ids


class ClassifierInputs:
    """Encodes for one model, with the template options, the date and the stop tokens of the run's `rendering`."""

    def __init__(self, files: ModelFiles, config: PreTrainedConfig, rendering: Rendering | None) -> None:
        self.config, self.tokenizer = config, files.tokenizer()
        self.context = min(context_length(config) or 4096, self.tokenizer.model_max_length)
        self._is_ours = _is_ours(files, config)
        self.reads_images = self._is_ours and image_format(self.tokenizer) is not None
        # Models from earlier releases do not have this setting, and were trained on plain prompts without a template.
        self._questions_as_chat = getattr(config, QUESTIONS_SETTING, not self._is_ours)
        chat = getattr(config, CHAT_SETTING, "auto") if self.tokenizer.chat_template else False
        self._reasoning = markers_of(rendering.tokenizer) if rendering else Reasoning()  # the policy's markers
        rendering = rendering or Rendering(self.tokenizer, Data())
        self._rendering = rendering.for_model(self.tokenizer, files.stop_ids()).with_settings(
            max_length=self.context, max_prompt_length=None, overlong="truncate", chat=chat, control_tokens="keep"
        )
        self._template = Template(self.tokenizer, today=rendering.today)

    def encode(self, record: Record, completion: str, *, is_causal: bool) -> Encoded:
        prompt, completion = record.prompt, self._reasoning.continuation(record.prompt, completion)
        if self.reads_images and digests_in(prompt) and (images := image_format(self.tokenizer)):
            completion = MARK.sub("", completion).replace(images.placeholder, "")  # a policy may spell them
        if not self.reads_images:
            record = replace(record, prompt=(prompt := replace_marks(prompt, repeat(""))))
        if not isinstance(prompt, str) and prompt and prompt[-1]["role"] == "assistant":
            prompt, completion = prompt[:-1], prompt[-1]["content"] + completion  # joins the prefill
        if self._is_ours:
            return self._as_trained(replace(record, prompt=prompt), completion)
        if self._reads_pairs(is_causal=is_causal):  # if the pair is too long, the longer text loses its end
            question = prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)
            return self._tokenized(question, completion, add_special_tokens=True)
        if isinstance(prompt, str):
            if not (self.tokenizer.chat_template and (is_causal or record.adaptable)):
                return self._as_text(prompt + completion, add_special_tokens=True)
            if MARKER.search(prompt):  # it may be rendered already, and must get no second template
                return self._as_trained(record, completion)
            prompt = [turn("user", prompt)]
        elif not self.tokenizer.chat_template:
            text = f"{transcript(prompt)}{ASSISTANT} {completion.removeprefix(' ')}"
            return self._as_text(text, add_special_tokens=True)
        options = self._rendering.settings.template_options | (record.options or {})
        text = self._template.render([*prompt, turn("assistant", completion)], record.tools, options)
        return self._as_text(text, add_special_tokens=False)

    def _reads_pairs(self, *, is_causal: bool) -> bool:
        """Whether the model is a cross-encoder: its config says so, or it is an encoder with a single ranking score."""
        config, tokenizer = self.config, self.tokenizer
        if tokenizer.chat_template:
            return False
        if any(getattr(config, key, None) for key in _CROSS_ENCODER_KEYS):
            return True
        ranks = config.num_labels == 1 and config.problem_type is None
        return ranks and not is_causal and "sep_token" in tokenizer.special_tokens_map

    @cached_property
    def _encoder(self) -> Encoder:
        return self._rendering.encoder()

    def _as_trained(self, record: Record, completion: str) -> Encoded:
        encoder = self._encoder
        if isinstance(record.prompt, str):
            record = replace(record, completions=[completion], whole=False, adaptable=False)
        else:
            record = replace(record, completions=[[turn("assistant", completion)]], whole=False)
        render = encoder.drafter.draft_as_chat if self._questions_as_chat else encoder.drafter.draft
        draft = render(record, Counter())[0]
        example = encoder.fit(draft, encoder.encode([draft])[0])
        return Encoded(example.prompt + example.responses[0].ids, example.truncated)

    def _as_text(self, text: str, *, add_special_tokens: bool) -> Encoded:
        """Encode a single text, which is truncated from the left if it is too long."""
        self.tokenizer.truncation_side = "left"
        return self._tokenized(text, add_special_tokens=add_special_tokens)

    def _tokenized(self, *texts: str, add_special_tokens: bool) -> Encoded:
        batch = [[text] for text in texts]  # outside a batch, an empty second text would count as none
        tokenize: Any = partial(self.tokenizer, *batch, add_special_tokens=add_special_tokens)
        found = tokenize(verbose=False)
        if is_truncated := len(found.input_ids[0]) > self.context:
            found = tokenize(truncation=True, max_length=self.context)
        types = found["token_type_ids"][0] if len(texts) == 2 and "token_type_ids" in found else None
        return Encoded(found.input_ids[0], is_truncated, types)


def _is_ours(files: ModelFiles, config: PreTrainedConfig) -> bool:
    """Whether the model was trained with `mode=reward`."""
    if hasattr(config, CHAT_SETTING) or has_score_head(config) or files.path == tiny.NAME:
        return True
    return files.base() != files and migrate.is_our_adapter(user_path(files.path))
