"""The vLLM server that a run needs: the command that starts it, and checks of a running server."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from conf.schema import Config
from data.errors import UserError
from data.locks import exclusive
from data.storage import atomic_write, make_folder, user_path
from trainers.models import adapters, quantization, tiny
from trainers.models.builder import ModelBuilder
from trainers.models.files import ModelFiles
from trainers.sampling.client import Served
from trainers.sampling.transfer import adapted_layers, merge_reason

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank accepts
_PROCESSED = "processed_logprobs"
_IGNORED_KEYS = ("dtype", "transformers_version", "use_cache", "architectures", "quantization_config")
_TRAINING_KEYS = ("initializer_range", "dropout", "pdrop", "router_aux_loss_coef", "output_router_logits")


@dataclass(frozen=True)
class Serving:
    """How the server must be started for a run."""

    config: Config
    files: ModelFiles
    model: PreTrainedConfig
    precision: torch.dtype
    rank: int = 0  # the LoRA rank, if the adapter is sent unmerged
    merged_because: str | None = None  # why the adapter is merged into the weights, if it is

    @classmethod
    def of(cls, builder: ModelBuilder) -> "Serving":
        """Find what the builder's policy needs, without loading weights. Rejects a policy that vLLM cannot serve."""
        config, files, policy = builder.config, builder.files.base(), adapters.unwrap_peft(builder.build(empty=True))
        _require_servable(files, policy)
        serving = cls(
            config, _tiny_files(config) if files.path == tiny.NAME else files, files.config(), builder.precision
        )
        if not adapted_layers(policy):
            return serving
        if reason := "sampling.merge_lora is set" if config.sampling.merge_lora else merge_reason(policy):
            return replace(serving, merged_because=reason)
        settings = policy.peft_config["default"]
        rank = max([settings.r, *settings.rank_pattern.values()])
        if rank > _LORA_RANKS[-1]:
            return replace(serving, merged_because=f"its rank is over {_LORA_RANKS[-1]}")
        return replace(serving, rank=rank)

    @property
    def needs_log_probs(self) -> bool:
        """Whether the run reads the log-probabilities of its samples."""
        return self.config.mode.samples_each_step and self.config.task == "train"

    @property
    def command(self) -> str:
        files, port = self.files, urlsplit(str(self.config.sampling.url)).port or 8000
        folder = user_path(files.path)
        variables = ["VLLM_SERVER_DEV_MODE=1", *(["VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"] if self.rank else [])]
        words: list[object] = ["vllm", "serve", folder.resolve() if folder.is_dir() else files.path]
        words += ["--host", "127.0.0.1", "--port", port, "--dtype", str(self.precision).removeprefix("torch.")]
        words += ["--max-model-len", self.config.data.max_length, "--generation-config", "vllm"]
        if self.needs_log_probs:
            words += ["--logprobs-mode", _PROCESSED]
        if self.rank:
            words += ["--enable-lora", "--max-lora-rank", min(rank for rank in _LORA_RANKS if rank >= self.rank)]
        if files.revision:
            words += ["--revision", files.revision]
        if files.trust_remote_code:
            words += ["--trust-remote-code"]
        return f"{' '.join(variables)} {shlex.join(map(str, words))}"

    def can_hold(self, model: PreTrainedConfig) -> bool:
        """Whether a model differs from the served one in its weights alone."""
        return _first_difference(self.model.to_dict(), model.to_dict()) is None

    def faults(self, served: Served, settings: dict[str, Any]) -> Iterator[str]:
        """Why a running server is unsuitable, as far as its reported settings show."""
        config, engine = self.config, settings.get("vllm_config", {})
        if served.root and served.root != self.files.path:
            with suppress(UserError):  # its files may be on its own machine only
                theirs = ModelFiles(served.root, "The server's model").config()
                if difference := _first_difference(theirs.to_dict(), self.model.to_dict()):
                    yield f"holds another model, {served.root}, whose {difference}"
        if served.max_model_len and served.max_model_len < config.data.max_length:
            yield f"takes {served.max_model_len} tokens, fewer than data.max_length={config.data.max_length}"
        mode = engine.get("model_config", {}).get("logprobs_mode", _PROCESSED)
        tempered = self.needs_log_probs and config.sampling.temperature != 1
        if mode != _PROCESSED and (tempered or mode != "raw_logprobs"):
            yield f"gives {mode}, and not log-probabilities at the sampling temperature"
        if self.rank and engine:
            if not engine.get("lora_config"):
                yield "has no --enable-lora (for a model that vLLM cannot adapt, set sampling.merge_lora=true)"
            elif (most := engine["lora_config"].get("max_lora_rank", self.rank)) < self.rank:
                yield f"takes adapters up to rank {most}, not {self.rank}"
            if not settings.get("vllm_env", {}).get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", True):
                yield "cannot load adapters, as VLLM_ALLOW_RUNTIME_LORA_UPDATING is not set"


def _require_servable(files: ModelFiles, policy: PreTrainedModel) -> None:
    stored, otherwise = files.config(), "or set sampling.engine=builtin."
    if (kind := quantization.published_kind(stored)) != quantization.NONE:
        raise UserError(
            f"vLLM would hold {files.path} in {kind}, and could not take this run's weights. "
            f"Name the model that it was made from, {otherwise}"
        )
    rows, wanted = (config.get_text_config().vocab_size for config in (stored, policy.config))
    if rows != wanted:
        raise UserError(
            f"Added tokens give the policy {wanted:,} embeddings, and a vLLM server of {files.path} has room for "
            f"{rows:,}. Start from a model that has them, such as the model/ of a mode=sft run, {otherwise}"
        )
    layers = [policy.get_input_embeddings(), policy.get_output_embeddings()]
    embeddings, head = (getattr(layer, "base_layer", layer) for layer in layers)
    if head.weight is embeddings.weight and layers != [embeddings, head]:
        raise UserError(
            f"vLLM holds one matrix for the embeddings and the head of {files.path}, and an adapter on either would "
            f"untie them. Leave both out of model.lora.targets, {otherwise}"
        )


def _tiny_files(config: Config) -> ModelFiles:
    """Save the built-in tiny model to a folder, because a server can only start from files."""
    folder = make_folder(config.cache_folder, "cache_dir") / "tiny-v1"
    with exclusive(folder.with_suffix(".lock"), "writing the tiny model"):
        if not folder.exists():
            with atomic_write(folder) as scratch:
                tiny.tiny_model(transformers.AutoModelForCausalLM, tiny.tiny_config()).save_pretrained(scratch)
                tiny.tiny_tokenizer().save_pretrained(scratch)
    return ModelFiles(str(folder), "model.path")


def _first_difference(one: dict[str, Any], other: dict[str, Any]) -> str | None:
    """Describe the first setting that both model configs have and that makes them compute differently."""
    for name in sorted(one.keys() & other.keys(), key=lambda name: (name != "model_type", str(name))):
        if name in _IGNORED_KEYS or str(name).startswith("_") or str(name).endswith(("_token_id", *_TRAINING_KEYS)):
            continue
        if isinstance(one[name], dict) and isinstance(other[name], dict):
            if difference := _first_difference(one[name], other[name]):
                return difference
        elif one[name] != other[name]:
            return f"{name} is {one[name]}, not {other[name]}"
    return None
