"""LoRA through peft: adding adapters, going on from saved ones, and saving them."""

import json
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from conf.schema import Lora
from data.errors import UserError, first_line
from data.storage import user_path
from trainers.models.merging import merged
from trainers.models.quantization import BITSANDBYTES, NONE
from trainers.models.structure import is_multimodal, is_reward_model, language_model, name_of, routers
from trainers.models.targets import choose_targets

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel

_WEIGHTS = "adapter_model.safetensors"
_BASE, _BASE_VERSION = "base_quantization.json", 1


def bare(model: PreTrainedModel) -> PreTrainedModel:
    """The transformers model, with any adapters inside it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def add_adapter(model: PreTrainedModel, lora: Lora, *, targets_by_peft: bool = False) -> PreTrainedModel:
    import peft

    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=lora.targets or "all-linear",
        task_type="SEQ_CLS" if is_reward_model(model) else "CAUSAL_LM",
    )
    if targets_by_peft:
        return _wrapped(model, settings)
    modules, settings.target_parameters = _for_peft(model, lora)
    settings.target_modules = set(modules)
    adapted = _wrapped(model, settings)
    adapted.peft_config["default"].target_modules = modules  # peft shortens them, and would misread those when loading
    return adapted


def _for_peft(model: PreTrainedModel, lora: Lora) -> tuple[set[str], list[str] | None]:
    """The layers and the parameters to adapt. Layers go by their last name, if that can mean nothing else."""
    targets = choose_targets(model, lora.targets)
    modules = {target.name for target in targets if not target.parameter}
    leaves = {name.rpartition(".")[2] for name in modules}
    named_so = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in leaves}
    parameters = [target.parameter for target in targets if target.parameter]
    return leaves if named_so == modules and not routers(model) else modules, parameters or None


def _wrapped(model: PreTrainedModel, settings: "PeftConfig") -> PreTrainedModel:
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it itself for GPT-2's layers
        warnings.filterwarnings("ignore", ".*base_model_name_or_path")  # it is set as the adapter is saved
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # they are untied as the adapter is merged
        return peft.get_peft_model(model, settings)


def load_adapter(model: PreTrainedModel, folder: Path, lora: Lora, *, empty: bool, merge: bool) -> PreTrainedModel:
    """The model with a saved adapter: beside its weights, or merged into them."""
    import peft

    if not (folder / _WEIGHTS).exists():
        raise UserError(f"{folder} holds no {_WEIGHTS}, and pickled weights are not loaded. Save it as safetensors.")
    settings = peft.PeftConfig.from_pretrained(str(folder))
    same = getattr(settings, "r", None) == lora.rank and lora.alpha in (
        None,
        getattr(settings, "lora_alpha", None),
    )
    tensors = _fit_to_whole_model(model, settings, load_file(folder / _WEIGHTS))
    if lora.rank and not (same and _has_targets(model, settings, lora)):
        raise UserError(
            f"{folder} is an adapter of rank {getattr(settings, 'r', None)}, whose rank, alpha and targets cannot "
            "change. Set model.lora.rank to that, or start new adapters from its merged model/."
        )
    if (settings.task_type == "SEQ_CLS") != is_reward_model(model) and lora.rank:
        raise UserError(f"{folder} adapts a model with another head. Start from its merged model/.")
    if empty and merge:
        return model
    settings.inference_mode = False
    try:
        adapted = _wrapped(model, settings)
        if not empty and (unknown := peft.set_peft_model_state_dict(adapted, tensors).unexpected_keys):
            raise ValueError(f"the model has no place for {unknown[0]}")
    except (ValueError, RuntimeError) as error:
        raise UserError(f"{folder} does not fit its base model: {first_line(error)}. Check both.") from error
    return merged(adapted).requires_grad_() if merge else adapted


def _has_targets(model: PreTrainedModel, settings: "PeftConfig", lora: Lora) -> bool:
    """Whether a saved adapter is on what `lora.targets` names, if it names any."""
    saved = set(settings.target_modules or ())
    if not lora.targets or set(lora.targets) == saved:
        return True
    if modules := _for_peft(model, lora)[0]:
        return modules == saved or {name.rpartition(".")[2] for name in modules} == saved
    return not saved


def _fit_to_whole_model(
    model: PreTrainedModel, settings: "PeftConfig", tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Rename the tensors and the targets of an adapter that was made on a multimodal model's language model alone."""
    inner = name_of(language_model(model), model)
    if not is_multimodal(model.config) or any("language_model." in name for name in tensors):
        return tensors
    for kind in ("target_modules", "target_parameters"):
        if isinstance(names := getattr(settings, kind, None), list | set):
            setattr(settings, kind, type(names)(re.sub(r"^model\.", f"{inner}.", name) for name in names))
    return {re.sub(r"^base_model\.model\.model\.", f"base_model.model.{inner}.", k): v for k, v in tensors.items()}


def holds_embeddings(folder: Path) -> bool:
    """Whether an adapter was saved with embeddings, as it is when tokens were added."""
    with safe_open(folder / _WEIGHTS, "pt") as weights:
        return any("lora_" not in name and "score" not in name for name in weights.keys())  # noqa: SIM118


def train_embeddings(model: PreTrainedModel) -> None:
    """Unfreeze the embeddings, as new tokens mean nothing until their rows are trained."""
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        layer.requires_grad_()


def save_adapter(adapted: "PeftModel", folder: Path, base_path: str, revision: str | None, quantized: str) -> None:
    settings = adapted.peft_config["default"]
    base = user_path(base_path)
    settings.base_model_name_or_path = str(base.resolve()) if base.is_dir() else base_path
    settings.revision = revision
    embeddings = adapted.get_input_embeddings().weight.requires_grad
    adapted.save_pretrained(str(folder), save_embedding_layers=embeddings)
    if quantized != NONE:
        (folder / _BASE).write_text(json.dumps({"format_version": _BASE_VERSION, "quantization": quantized}))


def base_quantization(folder: Path) -> str:
    """What the base of a saved adapter was quantized to while it was trained."""
    if not (file := folder / _BASE).exists():
        return NONE
    damaged = UserError(f"{file} is damaged. Remove it, and set the run's model.quantization yourself.")
    try:
        stored = json.loads(file.read_text())
        version, kind = stored["format_version"], stored.get("quantization")
    except (ValueError, LookupError, TypeError) as error:
        raise damaged from error
    if version != _BASE_VERSION:
        raise UserError(f"{file} has format version {version}, which this preftune cannot read. Update preftune.")
    if kind not in BITSANDBYTES:
        raise damaged
    return kind
