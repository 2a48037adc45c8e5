"""The vLLM server that a run needs: the command that starts it, and checks of a running server."""

import re
import shlex
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

import psutil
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
from trainers.models.quantized_linear import weight_count
from trainers.sampling.client import Served
from trainers.sampling.transfer import adapted_layers, merge_reason

ANOTHER_GPU = "ANOTHER_GPU"  # in a printed command, where no GPU is known to be free
SPARE = 0.1  # the most of a shared GPU's memory that is left to neither the trainer nor the server
_LEAST_VERSION = (0, 16)  # the first whose reload_weights takes a folder
_SHARE, _USUAL_SHARE = "--gpu-memory-utilization", 1.0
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
    url: str
    weight_bytes: int  # on the server
    rank: int = 0  # the LoRA rank, if the adapter is sent unmerged
    merged_because: str | None = None  # why the adapter is merged into the weights, if it is
    devices: str | None = None  # its CUDA_VISIBLE_DEVICES
    share: float | None = None  # of the GPU's memory, if it shares the trainer's

    @classmethod
    def of(cls, builder: ModelBuilder, url: str) -> "Serving":
        """Find what the builder's policy needs, without loading weights. Rejects a policy that vLLM cannot serve."""
        config, files, policy = builder.config, builder.files.base(), adapters.unwrap_peft(builder.build(empty=True))
        _require_servable(files, policy)
        served, precision = _tiny_files(config) if files.path == tiny.NAME else files, builder.precision
        serving = cls(config, served, files.config(), precision, url, weight_count(policy) * precision.itemsize)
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
        return self.config.weighs_samples and self.config.task == "train"

    @property
    def host(self) -> str:
        name = str(urlsplit(self.url).hostname)
        return "127.0.0.1" if name in ("localhost", "0.0.0.0") else name

    @property
    def port(self) -> int:
        """vLLM's usual one for an https address without a port, which leads to a proxy."""
        parts = urlsplit(self.url)
        return parts.port or (80 if parts.scheme == "http" else 8000)

    @property
    def is_local(self) -> bool:
        own = {each.address for addresses in psutil.net_if_addrs().values() for each in addresses}
        return bool(self.config.sampling.command) or self.host in {*own, socket.gethostname().lower()}

    @property
    def command(self) -> str:
        """`invocation`, as it is typed in a shell."""
        variables, words = self.invocation
        return " ".join([*(f"{name}={shlex.quote(value)}" for name, value in variables.items()), shlex.join(words)])

    @property
    def invocation(self) -> tuple[dict[str, str], list[str]]:
        """The environment variables and the words that start the server.

        The model and the options go after the word `serve`, so that the user's own options override them. A command
        without that word gets the variables alone.
        """
        words = shlex.split(self.config.sampling.command or "vllm serve")
        has_share = any(word.replace("_", "-").startswith(_SHARE) for word in words)
        variables = {"VLLM_SERVER_DEV_MODE": "1"} | ({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"} if self.rank else {})
        names_gpu = has_share or "serve" not in words or any("CUDA_VISIBLE_DEVICES=" in word for word in words)
        if self.devices and not (self.devices == ANOTHER_GPU and names_gpu):
            variables["CUDA_VISIBLE_DEVICES"] = self.devices
        while found := re.fullmatch(r"(\w+)=(.*)", words[0], re.DOTALL):
            variables[found[1]], words = found[2], words[1:]
        words[0] = str(user_path(words[0])) if words[0].startswith("~") else words[0]
        if "serve" in words:
            at, folder = words.index("serve") + 1, user_path(self.files.path)
            if at == len(words) or words[at].startswith("-"):  # else the user has named the model
                words.insert(at, str(folder.resolve()) if folder.is_dir() else self.files.path)
            words[at + 1 : at + 1] = map(str, self._options())
        return variables, words

    def _options(self) -> list[object]:
        words: list[object] = ["--host", self.host, "--port", self.port]
        words += ["--dtype", str(self.precision).removeprefix("torch.")]
        words += ["--max-model-len", self.config.data.max_length, "--generation-config", "vllm"]
        if self.needs_log_probs:
            words += ["--logprobs-mode", _PROCESSED]
        if self.rank:
            words += ["--enable-lora", "--max-lora-rank", min(rank for rank in _LORA_RANKS if rank >= self.rank)]
        if self.config.sampling.colocate:
            words += ["--enable-sleep-mode"]
        if self.share:
            words += [_SHARE, self.share]
        if self.files.revision:
            words += ["--revision", self.files.revision]
        if self.files.trust_remote_code:
            words += ["--trust-remote-code"]
        return words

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
        if config.sampling.colocate and not engine.get("model_config", {}).get("enable_sleep_mode", True):
            yield "has no --enable-sleep-mode, which sampling.colocate needs"
        if self.share and (cache := engine.get("cache_config")) and not cache.get("kv_cache_memory_bytes"):
            taken = cache.get("gpu_memory_utilization") or _USUAL_SHARE
            if taken > self.share + SPARE:
                yield f"takes up to {taken:.0%} of the GPU's memory, and the trainer leaves it {self.share:.0%}"
        if self.rank and engine:
            if not engine.get("lora_config"):
                yield "has no --enable-lora (for a model that vLLM cannot adapt, set sampling.merge_lora=true)"
            elif (most := engine["lora_config"].get("max_lora_rank", self.rank)) < self.rank:
                yield f"takes adapters up to rank {most}, not {self.rank}"
            if not settings.get("vllm_env", {}).get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", True):
                yield "cannot load adapters, as VLLM_ALLOW_RUNTIME_LORA_UPDATING is not set"


def version_fault(version: str) -> str | None:
    """Why a version is too old, if it is. One that was built from source without its tags is 0.1.dev or dev."""
    found = re.match(r"(\d+)\.(\d+)\.\d+", version)
    if not found or (int(found[1]), int(found[2])) >= _LEAST_VERSION:
        return None
    least = ".".join(map(str, _LEAST_VERSION))
    return f"is vLLM {found[0]}, and the run needs {least} or later. In its environment, run: pip install -U vllm"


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
