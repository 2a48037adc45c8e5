"""The reward from a sequence-classification model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel

from data.batching.batches import pad, pad_mask, padded_batch, plan_micro_batches
from data.corpus.rendering import Rendering
from data.episodes import Episode
from data.errors import UserError
from data.examples import Example, Response
from data.images import digests_in, has_images
from data.tokens.images import image_format
from trainers.models import tiny
from trainers.models.files import ModelFiles, has_score_head
from trainers.models.image_cache import ImageCache
from trainers.models.structure import body, is_reward_model, vision_parts
from trainers.rewards.classifier_inputs import ClassifierInputs, Encoded
from trainers.runtime.weights import digest_weights
from trainers.scoring.scorer import Scorer
from trainers.scoring.vision import Vision

log = logging.getLogger("preftune")

_BATCH_TOKENS = 4096
_KIND = "SequenceClassification"


class Classifier:
    """A sequence-classification model, which reads text through its own tokenizer and chat template.

    It uses the template options, the date and the stop tokens of the run's `rendering`. `plain_base` is as in
    `ModelFiles.weights`.
    """

    def __init__(
        self,
        files: ModelFiles,
        label: str | None,
        device: torch.device,
        dtype: torch.dtype,
        rendering: Rendering | None = None,
        plain_base: bool = False,
    ) -> None:
        self._plain_base = plain_base
        self.files, self.device, self.dtype = files, device, dtype
        self.stays_on_device = False  # after its next use
        self._warned = self._warned_of_images = False
        config = files.config()
        labels = {str(name).casefold(): int(number) for number, name in config.id2label.items()}
        choices = ", ".join(config.id2label.values())
        if not any(_KIND in name for name in config.architectures or [_KIND]) and not has_score_head(config):
            raise UserError(f"{files.setting}={files.path} is no classifier. Train one with mode=reward.")
        if (label is None and len(labels) > 1) or (label is not None and label.casefold() not in labels):
            raise UserError(f"{files.setting}={files.path} has the labels {choices}. Set its `label` to one of them.")
        self.label = None if label is None else labels[label.casefold()]
        self.independent_labels = len(labels) == 1 or config.problem_type == "multi_label_classification"
        self._inputs = ClassifierInputs(files, config, rendering)

    @cached_property
    def _is_causal(self) -> bool:
        return is_reward_model(self.files.base().weights(self.dtype, _KIND, empty=True))

    @cached_property
    def _storage_dtype(self) -> torch.dtype | None:
        """The 16-bit dtype in which a model that computes in fp32 is kept. It is upcast only while it scores."""
        files = self.files
        if (self._is_causal and self.dtype != torch.float32) or files.base() != files or files.path == tiny.NAME:
            return None
        try:
            stored = files.stored_dtype()
        except UserError:  # loading the model will report the problem
            return None
        if stored is None or stored == torch.float32:
            return None
        # A computed buffer, such as a sinusoidal table, would lose precision.
        return None if any(b.dtype == stored for b in files.weights(stored, _KIND, empty=True).buffers()) else stored

    @cached_property
    def _model(self) -> PreTrainedModel:
        """The model, on the CPU. Encoders and a causal model's head compute in fp32, since bf16 would tie scores."""
        if self._storage_dtype or not self._is_causal:
            return self.files.weights(self._storage_dtype or torch.float32, _KIND, plain_base=self._plain_base)
        is_adapter = self.files.base() != self.files  # an adapter's head may be in either of two files
        model = self.files.weights(torch.float32 if is_adapter else self.dtype, _KIND, plain_base=self._plain_base)
        for weight in body(model).parameters():
            if weight.dtype == torch.float32:  # skips quantized weights
                weight.data = weight.data.to(self.dtype)
        if not is_adapter:
            stored = {name: self.files.tensor(f"score.{name}") for name in model.score.state_dict()}
            model.score.float().load_state_dict(stored)
        model.score.register_forward_pre_hook(lambda head, inputs: inputs[0].float())
        return model

    def fingerprint(self) -> str:
        return digest_weights(map(self._upcast, self._model.state_dict().values()))

    def _upcast(self, weight: Tensor) -> Tensor:
        return weight.float() if weight.dtype == self._storage_dtype else weight

    @cached_property
    def _host_weights(self) -> dict[Tensor, Tensor]:
        """Each weight's tensor as it was loaded. A machine's ranks share those that are memory-mapped."""
        return {weight: weight.data for weight in self._model.parameters()}

    def keep_on_device(self, keep: bool) -> None:
        self.stays_on_device = keep
        if not keep:
            self._move_to_host()

    def _move_to_host(self) -> None:
        for weight, data in self._host_weights.items():
            weight.data = data
        self._model.to("cpu")  # moves the buffers, which hold a quantized model's matrices

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """Move the model to the device for the block only, since training needs that memory, unless it is to stay."""
        weights = self._host_weights  # recorded before the first move
        try:
            self._model.to(self.device)
            for weight in weights:
                weight.data = self._upcast(weight.data)
            yield
        finally:
            if not self.stays_on_device:
                self._move_to_host()

    @torch.no_grad()
    def __call__(self, episodes: Sequence[Episode]) -> list[float]:
        model = self._model
        is_causal = is_reward_model(model)
        records = (replace(e.row.record, prompt=e.prompt, tools=None) if e.trace else e.row.record for e in episodes)
        rows = [
            self._inputs.encode(record, e.text, is_causal=is_causal)
            for record, e in zip(records, episodes, strict=True)
        ]
        if not self._warned and (count := sum(row.is_truncated for row in rows)):
            limit = f"the {self._inputs.context} tokens that {self.files.path} reads"
            log.warning(f"{count:,} samples are truncated to {limit}, and later ones may be too.")
            self._warned = True
        if not (self._inputs.reads_images or self._warned_of_images) and any(digests_in(e.prompt) for e in episodes):
            log.warning(f"{self.files.path} scores the text without its images. mode=reward trains one that sees them.")
            self._warned_of_images = True
        padding = model.config.get_text_config().pad_token_id
        scores = torch.zeros(len(rows))
        examples = [Example([], [Response(row.ids)]) for row in rows]
        with self._on_device():
            # Without a padding token, transformers can find a sequence's end only in a batch of one.
            for members in plan_micro_batches(examples, False, 1 if padding is None else _BATCH_TOKENS)[0]:
                logits = self._logits([rows[at] for at in members], padding or 0).float().cpu()
                if self.label is not None:
                    logits = logits.sigmoid() if self.independent_labels else logits.softmax(1)
                scores[members] = logits[:, self.label or 0]
        return scores.tolist()

    def _logits(self, inputs: list[Encoded], padding: int) -> Tensor:
        """[rows, labels]"""
        rows = [tokens.ids for tokens in inputs]
        if has_score_head(self._model.config) or any(map(has_images, rows)):
            batch, scorer = (
                padded_batch([Example(row, [Response([])]) for row in rows], whole=True),
                Scorer(self._model),
            )
            if (images := image_format(self._inputs.tokenizer)) and vision_parts(self._model):
                scorer.vision = Vision(self._model, images, ImageCache())
            return scorer(batch.to(self.device))[:, None]
        given = {"input_ids": pad(rows, padding), "attention_mask": pad_mask(rows)}
        if types := [tokens.types for tokens in inputs if tokens.types]:
            given["token_type_ids"] = pad(types, 0)
        return self._model(**{name: value.to(self.device) for name, value in given.items()}).logits
