"""How a model is built: its head, its new tokens and its adapters."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import set_seed
from transformers import PreTrainedModel

from conf.schema import Config, Lora
from data.errors import UserError
from data.migrate import BUILD_VERSION
from data.storage import user_path
from trainers.models import adapters, tiny
from trainers.models.files import ModelFiles
from trainers.models.precision import (
    trained_dtype,
)
from trainers.models.quantization import BITSANDBYTES, NONE, is_third_party, published_kind
from trainers.models.quantized_linear import is_quantized, make_plain
from trainers.models.roles import policy_files, teacher_files, trains_policy
from trainers.models.structure import (
    is_multimodal,
    is_reward_model,
    language_model,
    projectors,
    vision_parts,
)
from trainers.models.targets import whole_layers
from trainers.models.token_rows import delta_of, train_rows
from trainers.models.vocabulary import Vocabulary, add_embeddings, untrained_markers

CHAT_SETTING = "preftune_chat"  # in a reward model's config: the `data.chat` that it was trained with
QUESTIONS_SETTING = "preftune_chat_questions"  # and whether its plain prompts got the template under auto


@dataclass
class ModelBuilder:
    """Builds a model the same way each time: from its files, or empty, to be filled later."""

    config: Config
    files: ModelFiles
    vocabulary: Vocabulary
    lora: Lora
    precision: torch.dtype
    version: int = BUILD_VERSION
    _untrained: list[int] | None = field(default=None, repr=False)

    @cached_property
    def source(self) -> ModelFiles:
        """The base model under any adapter, pinned to the hub's commit at the time of the first call."""
        base = self.files.base()
        return replace(base, revision=base.commit())

    @property
    def is_teacher(self) -> bool:
        return self.files == teacher_files(self.config)

    @property
    def _vision(self) -> str:
        """`model.vision`, which is only for the model that is trained."""
        return self.config.model.vision if self.files == policy_files(self.config) else "frozen"

    @cached_property
    def _quantization(self) -> tuple[str, bool]:
        """An adapter needs the base that it was trained on, and a resumed run the one that it began with."""
        section = "teacher" if self.is_teacher else "model"
        wanted, experts = getattr(self.config, section).quantization, self.version > 2
        for files in (
            [self.files] if self.is_teacher else [policy_files(self.config), self.files]
        ):  # a reference follows
            if files.base() == files or (own := adapters.base_quantization(user_path(files.path)))[0] == NONE:
                continue
            if wanted not in (NONE, own[0]):
                raise UserError(
                    f"{files.path} was trained on a base in {own[0]}. Set {section}.quantization={own[0]}, or name its "
                    "merged model/."
                )
            wanted, experts = own
        return wanted, experts

    @property
    def quantized(self) -> str:
        """The quantization applied to the base as it loads."""
        return self._quantization[0]

    @property
    def quantizes_experts(self) -> bool:
        """Whether that includes any stacked experts. A checkpoint that is published quantized stays as it is."""
        return self._quantization[1] and self.quantized != NONE == published_kind(self.files.config())

    @cached_property
    def weight_format(self) -> str:
        """The format of the built model's matrices. If all weights are trained, they are dequantized."""
        loaded = self.files.base().loaded_kind(self.quantized)
        trains_all = trains_policy(self.config) and not (self.config.model.lora.rank or self.is_teacher)
        return NONE if trains_all and loaded in BITSANDBYTES else loaded

    @property
    def _dtype(self) -> torch.dtype:
        """The type that weights load in. A frozen base needs no more than the compute precision."""
        if self.is_teacher and self.weight_format == NONE:
            return self._teacher_dtype
        if self.config.model.lora.rank or self.weight_format in BITSANDBYTES:
            return self.precision
        return torch.float32 if is_third_party(self.weight_format) else trained_dtype(self.config)

    @property
    def _teacher_dtype(self) -> torch.dtype:
        """Weights that are stored in 16 bits stay so, even in fp32. An adapter is merged in fp32."""
        files = self.files
        if files.base() != files:
            return torch.float32
        if self.precision != torch.float32 or self.config.shards or files.path == tiny.NAME:
            return self.precision
        is_measured = torch.get_default_device().type == "meta"  # for which nothing should be downloaded
        return (files.config().dtype if is_measured else files.stored_dtype()) or torch.float32

    def build(self, *, empty: bool = False, device: torch.device | None = None) -> PreTrainedModel:
        files, lora, tokenizer = self.files, self.lora, self.vocabulary.tokenizer
        base, reward = files.base(), self.config.mode.trains_reward_model
        set_seed(self.config.seed)  # for a new head or new adapters
        head: dict[str, Any] = {"pad_token_id": None} if reward else {}
        if reward and (self.config.task != "eval" or base != files):
            head["num_labels"] = 1
        merges = base != files and not lora.rank and self.weight_format == NONE
        if merges:  # merge on the CPU, as a GPU rounds differently and would change the model's fingerprint
            device = None
        kind, text_only = "SequenceClassification" if reward else "CausalLM", self.version == 1
        options: dict[str, Any] = head | {"quantized": self.quantized, "experts": self.quantizes_experts}
        model = base.weights(self._dtype, kind, empty=empty, text_only=text_only, device=device, **options)
        if self.weight_format == NONE and is_quantized(model):
            make_plain(model)
            model.requires_grad_()
        first = tokenizer if base == files else base.tokenizer()
        known = self.vocabulary.size if base == files else len(first)
        if (rows := model.get_input_embeddings().weight.shape[0]) < known:
            raise UserError(
                f"{base.path} has embeddings for {rows:,} tokens, but the vocabulary has {known:,}. "
                "Save the model together with its own tokenizer."
            )
        markers, whole_tables = self._untrained_markers(model), False
        ends = adapters.plain_embeddings(model)
        named_ends = [layer for layer in whole_layers(model, lora) if layer in ends] if lora.rank else []
        if base != files:
            folder = user_path(files.path)
            add_embeddings(model, known, self.vocabulary.size, (self.vocabulary.eos, first.eos_token_id or 0))
            exact = bool(lora.rank) and self.version > 2
            model = adapters.load_adapter(model, folder, lora, empty=empty, merge=merges, exact=exact)
            whole_tables = adapters.holds_embeddings(folder)
        stop_like = (tokenizer.eos_token_id, self.vocabulary.eos)
        add_embeddings(adapters.unwrap_peft(model), self.vocabulary.size, len(tokenizer), stop_like)
        if reward:
            if not hasattr(model, "score") or model.config.num_labels != 1:
                raise UserError(f"{files.path} is not a causal model with one score. Name one for mode=reward.")
            model.config.update({"pad_token_id": tokenizer.pad_token_id, CHAT_SETTING: self.config.data.chat})
            model.config.update({QUESTIONS_SETTING: any(source.chat for source in self.config.data.sources.values())})
            if self.version > 1:
                model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        if (
            lora.rank and base == files and not is_third_party(self.weight_format)
        ):  # a third-party format can only score
            model = adapters.add_adapter(model, lora, self._vision, targets_by_peft=self.version == 1)
        if lora.rank:
            new_tokens = list(range(self.vocabulary.size, len(tokenizer)))
            whole_tables |= bool(new_tokens) and not (lora.stop_tokens and _can_train_rows(adapters.unwrap_peft(model)))
            whole_tables |= bool(named_ends)
            if whole_tables:
                adapters.train_embeddings(model)
            else:
                _train_tokens(adapters.unwrap_peft(model), sorted({*markers, *new_tokens}))
            trained = trained_dtype(self.config)
            for weight in model.parameters():
                # Trained embeddings may make the residual stream fp32, which the norms must then match.
                if weight.requires_grad or (whole_tables and weight.ndim == 1 and trained == torch.float32):
                    weight.data = weight.data.to(trained)
        if self.version > 1:
            _freeze_unused_parts(adapters.unwrap_peft(model), self._vision, files.path)
        return model.requires_grad_(False) if self.is_teacher else model

    def _untrained_markers(self, model: PreTrainedModel) -> list[int]:
        """The tokens that LoRA cannot teach the model to write unless their embedding rows are trained."""
        wanted = self.lora.rank and self.lora.stop_tokens and self.config.task == "train"
        # A model that is built on the meta device is only measured, for which nothing should be downloaded.
        if not wanted or self.config.mode.trains_reward_model or torch.get_default_device().type == "meta":
            return []
        if self._untrained is None:
            self._untrained = untrained_markers(self.files.base(), model, self.vocabulary)
        return self._untrained


def _can_train_rows(model: PreTrainedModel) -> bool:
    """Whether an adapter can store a new token as rows alone. peft cannot do so with a bias, or beside LoRA."""
    ends = adapters.plain_embeddings(model)
    return len(ends) == 2 - is_reward_model(model) and all(getattr(layer, "bias", None) is None for layer in ends)


def _train_tokens(model: PreTrainedModel, tokens: list[int]) -> None:
    """Train the rows of these tokens, unless the head has an adapter, which already affects every token."""
    ends = adapters.plain_embeddings(model)
    if tokens and (is_reward_model(model) or model.get_output_embeddings() in ends):
        for layer in ends:
            if layer is ends[0] or delta_of(layer) is not delta_of(ends[0]):  # a tied head already shares the rows
                train_rows(model, layer, tokens)


def _freeze_unused_parts(model: PreTrainedModel, vision: str, path: str) -> None:
    """Freeze a reward model's LM head, an audio tower, and the parts for images that `model.vision` does not name."""
    if is_multimodal(model.config) or is_reward_model(model):
        head = model.score if is_reward_model(model) else model.get_output_embeddings()
        parts = {"projector": projectors, "all": vision_parts}[vision](model) if vision != "frozen" else []
        of_vision = {weight for part in parts for weight in part.parameters()}
        if vision != "frozen" and not any(weight.requires_grad for weight in of_vision):
            raise UserError(
                f"model.vision={vision} finds nothing to train in {path}. Leave it out or, if that is an adapter, "
                "start from its merged model."
            )
        for weight in set(model.parameters()) - {*language_model(model).parameters(), *head.parameters()} - of_vision:
            weight.requires_grad_(False)
