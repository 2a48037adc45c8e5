"""Loading a tokenizer, a config and weights from a hub id or a folder, with errors that a user can act on."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from data.errors import UserError, first_line
from trainers import tiny


@dataclass(frozen=True)
class ModelFiles:
    path: str
    setting: str  # the config key that names it
    revision: str | None = None
    trust_remote_code: bool = False

    def base(self) -> "ModelFiles":
        """Of an adapter's folder, the model that it adapts. Otherwise these files themselves."""
        settings = Path(self.path).expanduser() / "adapter_config.json"
        if not settings.exists():
            return self
        with self._explained():
            stored = json.loads(settings.read_text())
            path = stored["base_model_name_or_path"]
        return ModelFiles(path, f"the base model in {settings}", stored.get("revision"), self.trust_remote_code)

    def config(self) -> Any:
        base = self.base()
        if base.path == tiny.NAME:
            return tiny.tiny_config()
        with base._explained() as (path, options):
            return transformers.AutoConfig.from_pretrained(path, **options)

    def tokenizer(self) -> Any:
        if self.path == tiny.NAME:
            return tiny.tiny_tokenizer()
        if self.base() != self and not (Path(self.path).expanduser() / "tokenizer_config.json").exists():
            return self.base().tokenizer()
        with self._explained() as (path, options):
            tokenizer = transformers.AutoTokenizer.from_pretrained(path, **options)
        # Without its files, transformers makes a tokenizer that knows only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise UserError(f"{self.setting}={self.path} has no tokenizer files. Save the tokenizer into it.")
        return tokenizer

    def weights(self, dtype: torch.dtype, kind: str = "CausalLM", *, empty: bool = False, **changes: Any) -> Any:
        """The model as an `AutoModelFor<kind>`; if `empty`, with its weights on the meta device.

        `changes` go to its config. With `num_labels` among them, the model may gain a new head.
        """
        auto, config = getattr(transformers, f"AutoModelFor{kind}"), self.config()
        config.update(changes)
        # PyTorch's fused attention cannot soft-cap.
        softcap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        shape = {"dtype": dtype, "attn_implementation": "eager" if softcap else None}
        if self.path == tiny.NAME:
            return tiny.tiny_model(auto, config).to(dtype)
        with self._explained() as (path, options):
            if empty:
                with init_empty_weights(include_buffers=False):
                    model = auto.from_config(config, trust_remote_code=self.trust_remote_code, **shape)
                model.tie_weights()
                return model
            model, found = auto.from_pretrained(
                path, config=config, use_safetensors=True, output_loading_info=True, **shape, **options
            )
        new_head = "score." if "num_labels" in changes else ()
        if missing := sorted(name for name in found["missing_keys"] if not name.startswith(new_head)):
            raise UserError(
                f"{self.setting}={self.path} lacks {len(missing)} weights of a {type(model).__name__}, such as "
                f"{missing[0]}, which would start at random. Name a model that was saved as one."
            )
        return model

    @contextmanager
    def _explained(self) -> Iterator[tuple[str, dict[str, Any]]]:
        name, folder = f"{self.setting}={self.path}", Path(self.path).expanduser()
        if folder.is_dir() and not any((folder / name).exists() for name in ("config.json", "adapter_config.json")):
            hint = f"Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else "Name a model's folder."
            raise UserError(f"{name} holds no config.json. {hint}")
        if not folder.is_dir() and (folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.path)):
            raise UserError(f"{name} is not a folder (looked from {Path.cwd()}) or a hub id. Check the path.")
        try:
            yield str(folder), {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            remedy = "Check the name and the network; a gated model needs `hf auth login`."
            if "trust_remote_code" in str(error):
                remedy = "If you trust its code, set model.trust_remote_code=true."
            elif folder.is_dir() or "safetensors" in str(error):
                remedy = "It must be a whole model in safetensors files; pickled weights are not loaded."
            raise UserError(f"{name} cannot be loaded: {first_line(error)}\n{remedy}") from error


def context_length(config: Any) -> int | None:
    text = config.get_text_config()
    return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)


def check_context(files: ModelFiles, config: Any, max_length: int) -> None:
    context, why = context_length(config), "its context"
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        context = rope.get("original_max_position_embeddings") or context
        why = "beyond which its positions depend on the longest sequence in the batch"
    if context and 0 < context < max_length:
        raise UserError(
            f"data.max_length={max_length} is over the {context} tokens that {files.path} allows ({why}). "
            f"Set data.max_length={context} or less."
        )


@torch.no_grad()
def add_embeddings(model: Any, known: int, wanted: int, stop_like: tuple[int, int]) -> None:
    """Rows for the tokens from `known` to `wanted`, the same on every load: the mean of the others.

    `stop_like` is (new stop token, old EOS). The first is predicted like the second from the start.
    """
    if wanted <= known:
        return
    if wanted > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(wanted, mean_resizing=False)
    head = model.get_output_embeddings()
    outputs = [weight for weight in (head.weight, head.bias) if weight is not None] if head else []
    for weight in (model.get_input_embeddings().weight, *outputs):
        weight[known:wanted] = weight[:known].mean(0, dtype=torch.float32)
    for weight in outputs if stop_like[0] >= known else []:
        weight[stop_like[0]] = weight[stop_like[1]]
