"""The tokens that a classifier reads for a prompt and a reply: those that it was trained on.

For a model of `mode=reward`, training's own encoder makes them. Any other gets what its kind of model card shows.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from transformers import PreTrainedConfig

from conf.schema import Data
from data import migrate
from data.corpus.rendering import Rendering
from data.layouts.turns import ASSISTANT, transcript, turn
from data.records import Record
from data.storage import user_path
from data.tokens.encoder import Encoder
from data.tokens.template import MARKER, Template
from trainers.models import tiny
from trainers.models.builder import CHAT_SETTING, QUESTIONS_SETTING
from trainers.models.files import ModelFiles, context_length, has_score_head
from trainers.rewards.reasoning import Reasoning, reasoning_of

_CROSS_ENCODER_MARKS = ("sentence_transformers", "sbert_ce_default_activation_function")


@dataclass
class Tokens:
    ids: list[int]
    is_cut: bool
    types: list[int] | None = None  # of a text pair: which text each token is from


class ClassifierInputs:
    """Encodes for one model. `rendering` is the run's, whose template options, date and stop tokens it takes over."""

    def __init__(self, files: ModelFiles, config: PreTrainedConfig, rendering: Rendering | None) -> None:
        self.config, self.tokenizer = config, files.tokenizer()
        self.context = min(context_length(config) or 4096, self.tokenizer.model_max_length)
        self._is_ours = _is_ours(files, config)
        # Models of earlier releases do not say, and were trained on plain prompts as they are.
        self._questions_as_chat = getattr(config, QUESTIONS_SETTING, not self._is_ours)
        chat = getattr(config, CHAT_SETTING, "auto") if self.tokenizer.chat_template else False
        self._reasoning = reasoning_of(rendering.tokenizer) if rendering else Reasoning()  # the policy's
        rendering = rendering or Rendering(self.tokenizer, Data())
        self._rendering = rendering.for_model(self.tokenizer, files.stop_ids()).with_settings(
            max_length=self.context, max_prompt_length=None, overlong="truncate", chat=chat, control_tokens="keep"
        )
        self._template = Template(self.tokenizer, today=rendering.today)

    def encode(self, record: Record, reply: str, *, is_causal: bool) -> Tokens:
        prompt, reply = record.prompt, self._reasoning.continuing(record.prompt, reply)
        if not isinstance(prompt, str) and prompt and prompt[-1]["role"] == "assistant":
            prompt, reply = prompt[:-1], prompt[-1]["content"] + reply  # the prefill belongs to the completion
        if self._is_ours:
            return self._as_trained(replace(record, prompt=prompt), reply)
        if self._reads_pairs(is_causal=is_causal):  # if the pair is too long, the longer text loses its end
            question = prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)
            return self._tokenized(question, reply, add_special_tokens=True)
        if isinstance(prompt, str):
            if not (self.tokenizer.chat_template and (is_causal or record.adaptable)):
                return self._as_text(prompt + reply, add_special_tokens=True)
            if MARKER.search(prompt):  # it may be rendered already, and must get no second template
                return self._as_trained(record, reply)
            prompt = [turn("user", prompt)]
        elif not self.tokenizer.chat_template:
            return self._as_text(f"{transcript(prompt)}{ASSISTANT} {reply.removeprefix(' ')}", add_special_tokens=True)
        options = self._rendering.settings.template_options | (record.options or {})
        text = self._template.render([*prompt, turn("assistant", reply)], record.tools, options)
        return self._as_text(text, add_special_tokens=False)

    def _reads_pairs(self, *, is_causal: bool) -> bool:
        """Whether it is a cross-encoder: one that says so, or an encoder whose one score is no document's grade."""
        config, tokenizer = self.config, self.tokenizer
        if tokenizer.chat_template:
            return False
        if any(getattr(config, mark, None) for mark in _CROSS_ENCODER_MARKS):
            return True
        ranks = config.num_labels == 1 and config.problem_type is None
        return ranks and not is_causal and "sep_token" in tokenizer.special_tokens_map

    @cached_property
    def _encoder(self) -> Encoder:
        return self._rendering.encoder()

    def _as_trained(self, record: Record, reply: str) -> Tokens:
        encoder = self._encoder
        if isinstance(record.prompt, str):
            record = replace(record, completions=[reply], whole=False, adaptable=False)
        else:
            record = replace(record, completions=[[turn("assistant", reply)]], whole=False)
        render = encoder.drafter.draft_as_chat if self._questions_as_chat else encoder.drafter.draft
        draft = render(record, Counter())[0]
        example = encoder.fit(draft, encoder.encode([draft])[0])
        return Tokens(example.prompt + example.responses[0].ids, example.truncated)

    def _as_text(self, text: str, *, add_special_tokens: bool) -> Tokens:
        """One text, which loses its start if it is too long."""
        self.tokenizer.truncation_side = "left"
        return self._tokenized(text, add_special_tokens=add_special_tokens)

    def _tokenized(self, *texts: str, add_special_tokens: bool) -> Tokens:
        batch = [[text] for text in texts]  # outside a batch, an empty second text would count as none
        tokenize: Any = partial(self.tokenizer, *batch, add_special_tokens=add_special_tokens)
        found = tokenize(verbose=False)
        if is_cut := len(found.input_ids[0]) > self.context:
            found = tokenize(truncation=True, max_length=self.context)
        types = found["token_type_ids"][0] if len(texts) == 2 and "token_type_ids" in found else None
        return Tokens(found.input_ids[0], is_cut, types)


def _is_ours(files: ModelFiles, config: PreTrainedConfig) -> bool:
    """Whether `mode=reward` trained it."""
    if hasattr(config, CHAT_SETTING) or has_score_head(config) or files.path == tiny.NAME:
        return True
    return files.base() != files and migrate.is_our_adapter(user_path(files.path))
