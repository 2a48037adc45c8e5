"""LoRA through peft: adding adapters, continuing from saved ones, and saving them."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from conf.schema import Lora
from data.errors import UserError, first_line
from data.storage import atomic_write
from trainers.models.adapter_base import SETTINGS, WEIGHTS
from trainers.models.merging import merged
from trainers.models.quantization import BITSANDBYTES, NONE
from trainers.models.quantized_experts import dequantize_in_calls, stacks_of, with_placeholders
from trainers.models.structure import is_multimodal, is_reward_model, language_model, name_of, projectors, routers
from trainers.models.targets import choose_targets, tower_targets, whole_layers
from trainers.models.token_rows import layers_with_rows, rows_for_peft, set_rows, take_stored_rows, train_rows

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel

_END_LAYER = re.compile(r"(embed(?!_vision)\w*|\w*embeddings?|wte|lm_head|output)$")
_BASE = "base_quantization.json"
_WITHOUT_EXPERTS, _WITH_EXPERTS = 1, 2  # its format versions, by whether the base has quantized stacks of experts
REWARD_CONFIG = "reward_config.json"  # the config changes that turn the base into the adapter's reward model


def unwrap_peft(model: PreTrainedModel) -> PreTrainedModel:
    """The transformers model, with any adapters inside it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def add_adapter(
    model: PreTrainedModel, lora: Lora, vision: str = "frozen", *, targets_by_peft: bool = False
) -> PreTrainedModel:
    """`vision` is as in `model.vision`: the projector is trained whole, and the tower gets adapters."""
    import peft

    ends = plain_embeddings(model)  # these are trained in place, so that they stay tied and the head stays plain
    whole = [layer for layer in whole_layers(model, lora) if layer not in ends]
    whole += projectors(model) if vision != "frozen" else []
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=lora.targets or "all-linear",
        task_type="SEQ_CLS" if is_reward_model(model) else "CAUSAL_LM",
        lora_dropout=lora.dropout,
        use_rslora=lora.rslora,
        use_dora=lora.dora,
        modules_to_save=[name_of(layer, model) for layer in whole] or None,
    )
    if targets_by_peft:
        return _wrapped(model, settings)
    modules, settings.target_parameters = _for_peft(model, lora)
    modules |= tower_targets(model) if vision == "all" else set()
    settings.target_modules = set(modules)
    if settings.target_parameters and (lora.dropout or lora.dora):
        raise UserError(
            "peft adapts stacked experts with neither model.lora.dropout nor model.lora.dora. Leave those out, or "
            "adapt only plain layers, as in 'model.lora.targets=[q_proj,k_proj,v_proj,o_proj]'."
        )
    adapted = _wrapped(model, settings)
    adapted.peft_config["default"].target_modules = modules  # peft shortens them, and misreads that on loading
    return adapted


def _for_peft(model: PreTrainedModel, lora: Lora) -> tuple[set[str], list[str] | None]:
    """The layers and the parameters to adapt. Layers are given by their last name if that is unambiguous."""
    whole = tuple(f"{name_of(layer, model)}." for layer in whole_layers(model, lora))
    targets = [target for target in choose_targets(model, lora.targets) if not f"{target.name}.".startswith(whole)]
    if not targets:
        raise UserError("model.lora.modules_to_save leaves no layer to adapt. Name fewer, or train without LoRA.")
    modules = {target.name for target in targets if not target.parameter}
    leaves = {name.rpartition(".")[2] for name in modules}
    named_so = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in leaves}
    parameters = [target.parameter for target in targets if target.parameter]
    return leaves if named_so == modules and not routers(model) else modules, parameters or None


def _wrapped(model: PreTrainedModel, settings: "PeftConfig") -> PreTrainedModel:
    import peft

    with warnings.catch_warnings(), with_placeholders(model):
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it itself for GPT-2's layers
        warnings.filterwarnings("ignore", ".*base_model_name_or_path")  # it is set as the adapter is saved
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # they are untied as the adapter is merged
        adapted = peft.get_peft_model(model, settings)
    dequantize_in_calls(model)
    return adapted


def load_adapter(
    model: PreTrainedModel, folder: Path, lora: Lora, *, empty: bool, merge: bool, exact: bool = False
) -> PreTrainedModel:
    """The model with a saved adapter, either attached or merged into its weights.

    With `exact`, the layers that the adapter holds whole are loaded in fp32, and not rounded to the base's type.
    """
    settings, tensors, rows = _read_adapter(model, folder)
    rank, alpha = getattr(settings, "r", None), getattr(settings, "lora_alpha", None)
    if lora.rank and not (lora.rank == rank and lora.alpha in (None, alpha) and _has_targets(model, settings, lora)):
        raise UserError(
            f"{folder} is an adapter of rank {rank}, whose rank, alpha and targets cannot "
            "change. Set model.lora.rank to that, or start new adapters from its merged model (see task=export)."
        )
    for name in (
        name for name in ("rslora", "dora") if getattr(lora, name) and not getattr(settings, f"use_{name}", False)
    ):
        raise UserError(
            f"{folder} is an adapter without {name}. Leave model.lora.{name} out, or name its merged model."
        )
    wrapped = tuple(f".{name}" for name in getattr(settings, "modules_to_save", None) or ())
    for layer in (layer for layer in whole_layers(model, lora) if layer not in plain_embeddings(model)):
        if not f".{name_of(layer, model)}".endswith(wrapped):
            raise UserError(
                f"{folder} has no whole {name_of(layer, model)}. Leave it out of model.lora.modules_to_save."
            )
    settings.lora_dropout = lora.dropout
    if (settings.task_type == "SEQ_CLS") != is_reward_model(model) and lora.rank:
        raise UserError(f"{folder} adapts a model with another head. Start from its merged model/.")
    _resize_embeddings(model, tensors, max((max(ids) + 1 for _, ids, _ in rows), default=0))
    if empty and merge:
        return model
    settings.inference_mode, settings.trainable_token_indices = False, None
    with _fitting(folder):
        adapted = _wrapped(model, settings)
        if exact and holds_embeddings(folder):
            train_embeddings(adapted)
        for weight in adapted.parameters():
            if exact and weight.requires_grad:
                weight.data = weight.data.float()
        if not empty:
            _set_tensors(adapted, tensors)
        for name, ids, values in rows:
            train_rows(model, model.get_submodule(name), ids, values)
    return merged(adapted).requires_grad_() if merge else adapted


def take_adapter(adapted: "PeftModel", folder: Path) -> None:
    """Set the trained weights to those of a saved adapter of the same shape. Its base is not read."""
    _, tensors, rows = _read_adapter(unwrap_peft(adapted), folder)
    with _fitting(folder):
        _set_tensors(adapted, tensors)
        set_rows(unwrap_peft(adapted), rows)


def _set_tensors(adapted: "PeftModel", tensors: dict[str, Tensor]) -> None:
    import peft

    if unknown := peft.set_peft_model_state_dict(adapted, tensors).unexpected_keys:
        raise ValueError(f"the model has no place for {unknown[0]}")


@contextmanager
def _fitting(folder: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise UserError(f"{folder} does not fit its base model: {first_line(error)}. Check both.") from error


def _read_adapter(
    model: PreTrainedModel, folder: Path
) -> tuple["PeftConfig", dict[str, Tensor], list[tuple[str, list[int], Tensor]]]:
    """A saved adapter's settings, its tensors and its trained rows, under the names that they have in this model."""
    import peft

    if not (folder / WEIGHTS).exists():
        raise UserError(f"{folder} holds no {WEIGHTS}, and pickled weights are not loaded. Save it as safetensors.")
    settings = peft.PeftConfig.from_pretrained(str(folder))
    tensors = _fit_to_whole_model(model, settings, load_file(folder / WEIGHTS))
    # With `save_embedding_layers`, peft stores a wholly trained layer a second time under its wrapper's names.
    tensors = {name: tensor for name, tensor in tensors.items() if ".modules_to_save." not in name}
    return settings, tensors, take_stored_rows(model, getattr(settings, "trainable_token_indices", None), tensors)


def _resize_embeddings(model: PreTrainedModel, tensors: dict[str, Tensor], least: int) -> None:
    """Resize the embeddings to match an adapter's tensors or, if it has none for them, to at least `least` rows."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    axes = {"weight": 0, "base_layer.weight": 0, "lora_embedding_A": 1, "lora_B.weight": 0}  # along the vocabulary
    names = [f"base_model.model.{name_of(layer, model)}" for layer in (embeddings, head) if layer]
    keys = {f"{name}.{leaf}": axis for name in names for leaf, axis in axes.items()}
    rows = len(embeddings.weight)
    wanted = next((tensors[key].shape[axis] for key, axis in keys.items() if key in tensors), max(rows, least))
    if wanted != rows:
        model.resize_token_embeddings(wanted, mean_resizing=False)


def _has_targets(model: PreTrainedModel, settings: "PeftConfig", lora: Lora) -> bool:
    """Whether a saved adapter targets the layers that `lora.targets` names, if it names any."""
    saved = set(settings.target_modules or ()) - tower_targets(model)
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
    if not is_multimodal(model.config) or any("language_model." in name or inner in name for name in tensors):
        return tensors
    for kind in ("target_modules", "target_parameters"):
        if isinstance(names := getattr(settings, kind, None), list | set):
            setattr(settings, kind, type(names)(re.sub(r"^model\.", f"{inner}.", name) for name in names))
    return {re.sub(r"^base_model\.model\.model\.", f"base_model.model.{inner}.", k): v for k, v in tensors.items()}


def holds_embeddings(folder: Path) -> bool:
    """Whether an adapter was saved with whole embeddings."""
    saved = json.loads((folder / SETTINGS).read_text()).get("modules_to_save") or ()
    others = [r"lora_|score|trainable_tokens|\.bias$"]
    others += [rf"\.{re.escape(name)}\." for name in saved if not _END_LAYER.search(name)]
    with safe_open(folder / WEIGHTS, "pt") as weights:
        return any(not re.search("|".join(others), name) for name in weights.keys())  # noqa: SIM118


def plain_embeddings(model: PreTrainedModel) -> list[nn.Module]:
    """The embeddings and the head, unless they have their own adapter. A reward model's LM head is left out."""
    ends = [model.get_input_embeddings(), None if is_reward_model(model) else model.get_output_embeddings()]
    return [layer for layer in ends if isinstance(layer, nn.Embedding | nn.Linear)]


def train_embeddings(model: PreTrainedModel) -> None:
    """Unfreeze the embeddings, as new tokens mean nothing until their rows are trained."""
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        layer.requires_grad_()


def save_adapter(adapted: "PeftModel", folder: Path, base_id: str | None, revision: str | None, quantized: str) -> None:
    """Write an adapter in peft's format. `base_id` is None for a local base, whose path is not saved."""
    adapted.peft_config["default"].revision = revision
    embeddings = adapted.get_input_embeddings().weight.requires_grad
    adapted.save_pretrained(str(folder), save_embedding_layers=embeddings)
    stored = json.loads((folder / SETTINGS).read_text())
    stored["base_model_name_or_path"] = base_id
    if any(layers_with_rows(unwrap_peft(adapted))):
        indices, tensors = rows_for_peft(unwrap_peft(adapted), load_file(folder / WEIGHTS, backend="pread"))
        stored["trainable_token_indices"] = indices or None
        with atomic_write(folder / WEIGHTS) as scratch:
            save_file(tensors, scratch, {"format": "pt"})
    (folder / SETTINGS).write_text(json.dumps(stored, indent=2))
    if quantized != NONE:
        version = _WITH_EXPERTS if any(map(stacks_of, adapted.modules())) else _WITHOUT_EXPERTS
        (folder / _BASE).write_text(json.dumps({"format_version": version, "quantization": quantized}))


def config_changes(folder: Path) -> dict[str, Any]:
    """What a saved adapter changes in its base's config."""
    if not (file := folder / REWARD_CONFIG).exists():
        return {}
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is damaged. Restore it, or name the run's merged model/.") from error


def base_quantization(folder: Path) -> tuple[str, bool]:
    """The quantization that a saved adapter's base had during training, and whether stacked experts had it too."""
    if not (file := folder / _BASE).exists():
        return NONE, False
    damaged = UserError(f"{file} is damaged. Remove it, and set the run's model.quantization yourself.")
    try:
        stored = json.loads(file.read_text())
        version, kind = stored["format_version"], stored.get("quantization")
    except (ValueError, LookupError, TypeError) as error:
        raise damaged from error
    if version not in (_WITHOUT_EXPERTS, _WITH_EXPERTS):
        raise UserError(f"{file} has format version {version}, which this preftune cannot read. Update preftune.")
    if kind not in BITSANDBYTES:
        raise damaged
    return kind, version == _WITH_EXPERTS
