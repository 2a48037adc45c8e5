"""Loading a tokenizer, a config and weights from a hub id or a folder, with errors that a user can act on."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from conf.schema import Lora
from data.errors import UserError, first_line
from data.hub import is_hub_id, is_model_folder, listed_files
from data.storage import user_path
from data.tokens.tokenizer import Tokenizer
from trainers.models import adapters, quantization, tiny
from trainers.models.adapter_base import SETTINGS, find_base
from trainers.models.processors import image_format_of
from trainers.models.structure import is_multimodal, takes_images
from trainers.runtime.memory import is_out_of_memory

_SCORE_HEAD = "preftune_score_head"
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_PICKLED = "It must be a whole model in safetensors files; pickled weights are not loaded."


@dataclass(frozen=True)
class ModelFiles:
    path: str
    setting: str  # the config key that names it
    revision: str | None = None
    trust_remote_code: bool = False

    def base(self) -> "ModelFiles":
        """The model that an adapter's folder adapts, or else these files themselves."""
        settings = user_path(self.path) / SETTINGS
        if not settings.exists():
            return self
        with self.as_user_error():
            stored = json.loads(settings.read_text())
            named = stored["base_model_name_or_path"]
        path = find_base(settings.parent, named)
        return ModelFiles(path, f"the base model in {settings}", stored.get("revision"), self.trust_remote_code)

    def saved_in(self, folder: Path) -> "ModelFiles":
        """The files that a run has saved of this model."""
        return ModelFiles(str(folder), "the saved model", None, self.trust_remote_code)

    def commit(self) -> str | None:
        """The commit of a model on the hub."""
        is_local = self.path == tiny.NAME or user_path(self.path).is_dir()
        return None if is_local or not (config := self.file("config.json")) else config.parent.name

    @cached_property
    def names(self) -> list[str]:
        """The names of the files at the top of the model's folder or repository."""
        config, commit = self.file("config.json"), self.commit()
        here = [path.name for path in config.parent.iterdir() if path.is_file()] if config else []
        return sorted({*here, *(listed_files(self.path, commit) if commit else ())})

    def config(self) -> PreTrainedConfig:
        if (base := self.base()) != self:
            config = base.config()
            if changes := adapters.config_changes(user_path(self.path)):
                config.update(changes | {"architectures": ["PeftModelForSequenceClassification"]})
            return config
        if self.path == tiny.NAME:
            return tiny.tiny_config()
        with self.as_user_error() as (path, options):
            return transformers.AutoConfig.from_pretrained(path, **options)

    def tokenizer(self) -> Tokenizer:
        if self.path == tiny.NAME:
            return tiny.tiny_tokenizer()
        if self.base() != self and not (user_path(self.path) / "tokenizer_config.json").exists():
            return self.base().tokenizer()
        with self.as_user_error() as (path, options):
            tokenizer = transformers.AutoTokenizer.from_pretrained(path, **options)
        # Without its files, transformers makes a tokenizer that knows only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise UserError(f"{self.setting}={self.path} has no tokenizer files. Save the tokenizer into it.")
        with suppress(UserError):  # a folder may have a tokenizer and no usable config
            if takes_images(config := self.config()):
                tokenizer.image_format = image_format_of(self, config, tokenizer)
        return tokenizer

    def stop_ids(self) -> tuple[int, ...]:
        """The tokens at which the model's own generation config stops."""
        if self.path != tiny.NAME and (file := self.file(GENERATION_CONFIG_NAME)):
            with self.as_user_error():
                found = json.loads(file.read_text(encoding="utf-8")).get("eos_token_id")
        elif self.base() != self:
            return self.base().stop_ids()
        else:
            found = transformers.GenerationConfig.from_model_config(self.config()).eos_token_id
        return tuple(found) if isinstance(found, list) else () if found is None else (found,)

    def weights(
        self,
        dtype: torch.dtype,
        kind: str = "CausalLM",
        *,
        empty: bool = False,
        text_only: bool = False,
        quantized: str = quantization.NONE,
        experts: bool = True,
        plain_base: bool = False,
        device: torch.device | None = None,
        **changes: Any,
    ) -> PreTrainedModel:
        """The model as a `CausalLM` or for `SequenceClassification`; if `empty`, with its weights on the meta device.

        A multimodal model loads as its published class, unless `text_only`. `changes` update its config, and if they
        include `num_labels`, the model may gain a new head. The weights load directly onto `device`. An empty model is
        never quantized, and nor are stacked experts without `experts`. An adapter's base is quantized as in training,
        unless `plain_base`.
        """
        if (base := self.base()) != self:
            folder = user_path(self.path)
            own = adapters.config_changes(folder)  # the base may have no row for its padding token yet
            changes = {name: value for name, value in own.items() if name != "pad_token_id"} | changes
            quantized, experts = (quantization.NONE, False) if plain_base else adapters.base_quantization(folder)
            model = base.weights(
                dtype, kind, empty=empty, quantized=quantized, experts=experts, device=device, **changes
            )
            model.config.update(own)
            return adapters.unwrap_peft(adapters.load_adapter(model, folder, Lora(), empty=empty, merge=False)).eval()
        config, scores = self.config(), kind == "SequenceClassification"
        config.update(changes)
        if has_score_head(config) and not scores:
            raise UserError(f"{self.setting}={self.path} is a reward model. Name a language model, or set mode=reward.")
        attach = scores and (has_score_head(config) or ("num_labels" in changes and not _has_classifier(config)))
        loader = getattr(transformers, f"AutoModelFor{'CausalLM' if attach else kind}")
        if attach or not (scores or text_only):
            loader = _published_class(config) or loader
        loaded, published = self.loaded_kind(quantized), quantization.published_kind(config)
        if empty:
            model = self._empty(loader, config, dtype)
        else:
            options: dict[str, Any] = {"device_map": {"": device or "cpu"}}
            if published == quantization.NONE != loaded:
                like = self._empty(loader, deepcopy(config), dtype)
                options["quantization_config"] = quantization.loading_settings(like, loaded, dtype, experts=experts)
            model = self._load(loader, config, dtype, options, new_head="num_labels" in changes)
            if loaded in quantization.BITSANDBYTES:
                quantization.adopt(model, dtype)
            if published != quantization.NONE:  # saving would reverse these conversions, and so quantize again
                model._weight_conversions = None
        if attach:
            self._attach_score_head(model, empty)
        return model

    def loaded_kind(self, wanted: str, *, trains: bool = False) -> str:
        """The format in which the matrices load, such as none, nf4 or gptq, when `model.quantization` is `wanted`."""
        published = quantization.published_kind(self.config())
        return quantization.resolve_kind(f"{self.setting}={self.path}", published, wanted, trains=trains)

    def _empty(self, loader: Any, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
        if self.path == tiny.NAME:
            return tiny.tiny_model(loader, config).to(dtype)
        quantization.prepare_config(config, empty=True)
        with self.as_user_error(), init_empty_weights(include_buffers=False):
            if issubclass(loader, PreTrainedModel):
                model = loader._from_config(config, **_shape(config, dtype))
            else:
                model = loader.from_config(config, trust_remote_code=self.trust_remote_code, **_shape(config, dtype))
        model.tie_weights()
        return model

    def _load(
        self, loader: Any, config: PreTrainedConfig, dtype: torch.dtype, options: dict[str, Any], new_head: bool
    ) -> PreTrainedModel:
        if self.path == tiny.NAME:
            model = tiny.tiny_model(loader, config)
            if "quantization_config" not in options:
                return model.to(options["device_map"][""], dtype)
            return model.from_pretrained(None, config=config, state_dict=model.state_dict(), dtype=dtype, **options)
        quantization.prepare_config(config, empty=False)
        # transformers would post the id of a model without safetensors to a service, and load from its pull request.
        os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
        self._require_safetensors(getattr(config, "transformers_weights", None))
        with self.as_user_error() as (path, source):
            options = options | source | _shape(config, dtype)
            model, found = loader.from_pretrained(
                path, config=config, use_safetensors=True, output_loading_info=True, **options
            )
        if missing := sorted(name for name in found["missing_keys"] if not (new_head and name.startswith("score."))):
            raise UserError(
                f"{self.setting}={self.path} lacks {len(missing)} weights of a {type(model).__name__}, such as "
                f"{missing[0]}, which would start at random. Name a model that was saved as one."
            )
        if "score.weight" in found["missing_keys"] and model.device.type != "cpu":
            _init_head(model)
        return model

    def _require_safetensors(self, named: str | None) -> None:
        """`named` is the weights file that the config names, if any."""
        names = [named] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]
        if not any(".safetensors" in name and self.file(name) for name in names):
            raise UserError(
                f"{self.setting}={self.path} has no {SAFE_WEIGHTS_NAME}. {_PICKLED} Name a revision or a copy that has "
                "them. If you trust the model, transformers' from_pretrained and save_pretrained make one."
            )

    def _attach_score_head(self, model: PreTrainedModel, empty: bool) -> None:
        """Give a language model the head of a reward model: the one that it was saved with, or a new one."""
        width, device = model.config.get_text_config().hidden_size, "meta" if empty else model.device
        model.score = nn.Linear(width, 1, bias=False, dtype=model.dtype).to(device)
        if not has_score_head(model.config):
            _init_head(model)
        elif not empty:
            model.score.load_state_dict({"weight": self.tensor("score.weight")})
        setattr(model.config, _SCORE_HEAD, True)

    def tensor(self, name: str) -> torch.Tensor:
        """One tensor, as it is stored."""
        file = self.tensor_files()[name]
        with self.as_user_error(), safe_open(self.file(file.name) or file, "pt") as stored:
            return stored.get_tensor(name)

    def stored_dtype(self) -> torch.dtype | None:
        """The one floating type of the stored weights, if they have one. A hub model's are downloaded."""
        found = set()
        for file in set(self.tensor_files().values()):
            with self.as_user_error(), safe_open(self.file(file.name) or file, "pt") as stored:
                found |= {stored.get_slice(name).get_dtype() for name in stored.keys()}  # noqa: SIM118
        found.discard("I64")  # of positions
        return _FLOATS.get(found.pop()) if len(found) == 1 else None

    def file(self, name: str) -> Path | None:
        """One of the model's files, if it has it. A hub model's is downloaded."""
        with self.as_user_error() as (path, _):
            found = cached_file(path, name, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    def copy_files(self, names: Iterable[str], folder: Path) -> list[str]:
        """Copy those of these files that the model has, and return their names."""
        found = {name: file for name in names if (file := self.file(name))}
        for name, file in found.items():
            shutil.copyfile(file, folder / name)
        return list(found)

    def tensor_files(self) -> dict[str, Path]:
        """The file of each tensor, by the name that it is stored under."""
        single = self.file(SAFE_WEIGHTS_NAME)
        index = None if single else self.file(SAFE_WEIGHTS_INDEX_NAME)
        with self.as_user_error():
            if index:
                files = json.loads(index.read_text())["weight_map"]
                return {name: index.with_name(file) for name, file in files.items()}
            if not single:
                raise FileNotFoundError(f"it has no {SAFE_WEIGHTS_NAME}")
            with safe_open(single, "pt") as stored:
                return dict.fromkeys(stored.keys(), single)

    @contextmanager
    def as_user_error(self) -> Iterator[tuple[str, dict[str, Any]]]:
        name, folder = f"{self.setting}={self.path}", user_path(self.path)
        if folder.is_dir() and not is_model_folder(folder):
            hint = f"Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else "Name a model's folder."
            raise UserError(f"{name} holds no config.json. {hint}")
        if not folder.is_dir() and (folder.exists() or not is_hub_id(self.path)):
            raise UserError(f"{name} is not a folder (looked from {Path.cwd()}) or a hub id. Check the path.")
        try:
            yield str(folder), {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        except Exception as error:
            if is_out_of_memory(error):
                raise
            remedy = "Check the name and the network; a gated model needs `hf auth login`."
            if "trust_remote_code" in str(error):
                remedy = "If you trust its code, set model.trust_remote_code=true."
            elif isinstance(error, ImportError):
                remedy = "Install the library that it needs."
            elif folder.is_dir() or "safetensors" in str(error):
                remedy = _PICKLED
            raise UserError(f"{name} cannot be loaded: {first_line(error)}\n{remedy}") from error


def _init_head(model: PreTrainedModel) -> None:
    """Initialise a reward model's head from the CPU's generator, so that it is the same on every device."""
    weight, std = model.score.weight, getattr(model.config.get_text_config(), "initializer_range", 0.02)
    weight.data.copy_(torch.empty_like(weight, device="cpu").normal_(std=std))


def _shape(config: PreTrainedConfig, dtype: torch.dtype) -> dict[str, Any]:
    # PyTorch's fused attention cannot soft-cap.
    softcap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {"dtype": dtype, "attn_implementation": "eager" if softcap else None}


def has_score_head(config: PreTrainedConfig) -> bool:
    """Whether this is a language model with a `score` head attached, as its family has no classifier class."""
    return getattr(config, _SCORE_HEAD, False)


def require_language_model(files: ModelFiles) -> None:
    """Reject a reward model, or its adapter, before any weights load."""
    config, adapter = files.config(), user_path(files.path) / SETTINGS
    classifies = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    if adapter.exists():
        classifies = json.loads(adapter.read_text()).get("task_type") == "SEQ_CLS"
    if classifies or has_score_head(config):
        raise UserError(
            f"{files.setting}={files.path} is a reward model, which generates no completions. Name another model."
        )


def _has_classifier(config: PreTrainedConfig) -> bool:
    remote = "AutoModelForSequenceClassification" in getattr(config, "auto_map", {})
    return remote or type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def _published_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The class that a multimodal model was saved as. `AutoModelForCausalLM` would drop its towers, or reject it."""
    if not is_multimodal(config) or config.is_encoder_decoder or not config.architectures:
        return None
    found = getattr(transformers, config.architectures[0], None)
    return found if found and found.can_generate() and isinstance(config, found.config_class) else None
