"""Which weights LoRA adapts: by default the language model's projections and its routed experts."""

import logging
import re
from collections import Counter
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from conf.schema import Lora
from data.errors import UserError
from trainers.models.quantized_experts import stacks_of
from trainers.models.quantized_linear import QuantizedLinear
from trainers.models.structure import language_model, name_of, projectors, routers, vision_parts
from trainers.models.token_rows import layers_with_rows

log = logging.getLogger("preftune")

# Llama's names also match the same projections in other families, and the fused layers that contain them.
_ALIASES = {
    "q_proj": ("qkv_proj", "q_a_proj", "q_b_proj"),
    "k_proj": ("qkv_proj", "kv_a_proj_with_mqa", "kv_b_proj"),
    "v_proj": ("qkv_proj", "kv_a_proj_with_mqa", "kv_b_proj"),
    "o_proj": ("self_attn.out_proj",),
    "gate_proj": ("gate_up_proj", "w1", "input_linear"),
    "up_proj": ("gate_up_proj", "w3", "input_linear"),
    "down_proj": ("w2", "output_linear"),
}
# peft rejects the out_proj of these families, as their fused kernel reads its weight and would bypass an adapter.
_WITHOUT_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


@dataclass(frozen=True)
class Target:
    name: str  # of a layer, or of the experts' stacked matrices
    parameter: str | None  # set if peft must adapt a parameter and not a layer
    usual: bool  # adapted by default

    def is_named(self, given: str) -> bool:
        return any(self.name == name or self.name.endswith(f".{name}") for name in (given, *_ALIASES.get(given, ())))


def candidates(model: PreTrainedModel) -> list[Target]:
    """Every matrix of the language model and its head that can be adapted."""
    head = model.get_output_embeddings()
    text = {*language_model(model).modules(), head}
    named = [layer for name, layer in model.named_modules() if name.endswith(".router")]
    routing = {layer for router in (*routers(model), *named) for layer in router.modules()}
    found = []
    for name, layer in model.named_modules():
        leaf = name.rpartition(".")[2]
        if layer not in text or isinstance(layer, nn.Conv1d):
            continue
        if leaf == "out_proj" and model.config.model_type in _WITHOUT_OUT_PROJ:
            continue
        is_projection = isinstance(layer, nn.Linear | Conv1D)
        dimensions = {own: weight.ndim for own, weight in layer.named_parameters(recurse=False)}
        dimensions |= dict.fromkeys(stacks_of(layer), 3)
        for own, count in ({"weight": 2} if isinstance(layer, QuantizedLinear) else dimensions).items():
            if count == 3 and "expert" in name:
                found.append(Target(f"{name}.{own}", f"{name}.{own}", usual=True))
            elif count == 2 and own == "weight":
                odd_router = layer in routing and type(layer) is not nn.Linear  # it returns more than a projection
                plain = (is_projection or isinstance(layer, nn.Embedding)) and not odd_router
                usual = is_projection and layer is not head and layer not in routing and leaf != "shared_expert_gate"
                found.append(Target(name, None if plain else f"{name}.weight", usual))
    return found


def choose_targets(model: PreTrainedModel, given: list[str] | None) -> list[Target]:
    """The targets that `model.lora.targets` names, or the default ones."""
    found = candidates(model)
    if not given:
        usual = [target for target in found if target.usual]
        is_moe = any(hasattr(layer, "experts") for layer in language_model(model).modules())
        if is_moe and not any("expert" in target.name for target in usual):
            log.warning("The model's experts are stored in a form that LoRA cannot adapt, so they stay as they are.")
        return usual
    # A full name may refer to the language model as it is when loaded without its towers.
    inner = name_of(language_model(model), model)
    given = [re.sub(r"^model\.(?=layers\.|embed_tokens)", f"{inner}.", name) for name in given]
    chosen = [target for target in found if any(map(target.is_named, given))]
    text = {*language_model(model).modules()}
    towers = [f".{name}" for name, layer in model.named_modules() if layer not in text and type(layer) is nn.Linear]
    for name in (name for name in given if not any(target.is_named(name) for target in found)):
        if chosen and any(other.endswith(f".{name}") for other in towers):
            log.warning(f"model.lora.targets: text never reaches {name}. Only model.vision=all adapts a vision tower.")
            continue
        if name not in _ALIASES or not chosen:
            leaves = sorted({target.name.rpartition(".")[2] for target in found})
            raise UserError(f"model.lora.targets: the model has no layer {name}. Choose from {leaves}.")
        log.warning(f"model.lora.targets: the model has nothing like {name}. The other targets are adapted.")
    return chosen


def tower_targets(model: PreTrainedModel) -> set[str]:
    """The vision tower's linear layers."""
    inside = {layer for part in vision_parts(model) for layer in part.modules()}
    inside -= {layer for part in projectors(model) for layer in part.modules()}
    return {name for name, layer in model.named_modules() if layer in inside and type(layer) is nn.Linear}


def whole_layers(model: PreTrainedModel, lora: Lora) -> list[nn.Module]:
    """The layers that `model.lora.modules_to_save` names, by the ends of their names."""
    if not lora.modules_to_save:
        return []
    text = {*language_model(model).modules(), model.get_output_embeddings()}
    layers = {
        f".{name}": layer
        for name, layer in model.named_modules()
        if layer in text and any(True for _ in layer.parameters())
    }
    for name in (name for name in lora.modules_to_save if not any(own.endswith(f".{name}") for own in layers)):
        leaves = sorted({leaf for own in layers if not (leaf := own.rpartition(".")[2]).isdigit()})
        raise UserError(f"model.lora.modules_to_save: the model has no layer {name}. Choose from {leaves}.")
    return [layer for own, layer in layers.items() if own.endswith(tuple(f".{name}" for name in lora.modules_to_save))]


def adapted_counts(model: PreTrainedModel) -> dict[str, int]:
    """How many matrices have an adapter, by their name within a block, and how many tokens have trained rows."""
    names = []
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            parts = [*name.split("."), getattr(layer, "parameter_name", "weight")]
            kept = [part for part in parts if not part.isdigit() and part not in ("base_layer", "weight")]
            names.append(".".join(kept[-2:] if any(map(str.isdigit, parts)) else kept[-1:]))
    names += ["token rows"] * max((len(layer.rows_lora_ids) for _, layer in layers_with_rows(model)), default=0)
    return dict(Counter(name.removeprefix("layers.") for name in names))
