"""Finding the parts of a transformers model: its language model, vision tower, blocks, routers and head."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
_WIDTH_KEYS = ("hidden_size", "d_model")


def width_of(config: PreTrainedConfig) -> int:
    text = config.get_text_config()
    return next(getattr(text, name) for name in _WIDTH_KEYS if hasattr(text, name))


def has_experts(config: PreTrainedConfig) -> bool:
    return any(getattr(config.get_text_config(), name, None) for name in _EXPERT_COUNT_KEYS)


def is_reward_model(model: PreTrainedModel) -> bool:
    return isinstance(getattr(model, "score", None), nn.Module)


def is_multimodal(config: PreTrainedConfig) -> bool:
    return config.get_text_config() is not config


def takes_images(config: PreTrainedConfig) -> bool:
    return is_multimodal(config) and getattr(config, "vision_config", None) is not None


def _below_the_head(model: PreTrainedModel) -> list[PreTrainedModel]:
    """The models within this one that hold its token embeddings and not its head, the outermost first."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    inner = [module for module in model.modules() if isinstance(module, PreTrainedModel) and module is not model]
    return [part for part in inner if embeddings in part.modules() and head not in part.modules()] or [model.base_model]


def body(model: PreTrainedModel) -> PreTrainedModel:
    """The module that outputs the hidden states that the head reads."""
    return _below_the_head(model)[0]


def language_model(model: PreTrainedModel) -> PreTrainedModel:
    """The body without any vision or audio tower."""
    return _below_the_head(model)[-1]


def vision_parts(model: PreTrainedModel) -> list[nn.Module]:
    """All that turns an image into embeddings: the vision tower and the projector."""
    outer, text = body(model), language_model(model)
    parts = [] if outer is text else [part for name, part in outer.named_children() if "audio" not in name]
    return [part for part in parts if text not in part.modules() and any(True for _ in part.parameters())]


def projectors(model: PreTrainedModel) -> list[nn.Module]:
    """The layers between the vision tower and the language model. The Qwens keep them inside the tower."""
    parts = vision_parts(model)
    inner = [child for part in parts for name, child in part.named_children() if "merger" in name]
    layers = [part for part in parts if not isinstance(part, PreTrainedModel)] or inner
    return [each for layer in layers for each in (layer if isinstance(layer, nn.ModuleList) else [layer])]


def name_of(part: nn.Module, model: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def routers(model: PreTrainedModel) -> list[nn.Module]:
    """The MoE routers. Each is a sibling of its experts."""
    return [
        child
        for module in language_model(model).modules()
        if hasattr(module, "experts")
        for name, child in module.named_children()
        if re.fullmatch(r"router|gate", name)
    ]


def fp32_expert_stacks(model: PreTrainedModel) -> list[nn.Module]:
    """The MoE layers that hold all their experts' matrices in stacks of fp32."""
    layers = (layer for name, layer in language_model(model).named_modules() if name.endswith("experts"))
    return [layer for layer in layers if any(w.ndim == 3 and w.itemsize == 4 for w in layer.parameters(recurse=False))]


def feed_forward(block: nn.Module, names: Sequence[str] = ("mlp", "feed_forward", "block_sparse_moe")) -> Any:
    children = dict(block.named_children())
    return next((children[name] for name in names if name in children), None)


def blocks(model: PreTrainedModel) -> list[nn.Module]:
    """The repeated layers: the units of checkpointing and of sharding."""
    lists = [module for module in language_model(model).modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))


def weights_kept_in_fp32(model: PreTrainedModel) -> set[Tensor]:
    """The weights that transformers keeps in fp32 whatever the model's type, such as those of some routers."""
    marks = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    return {weight for name, weight in model.named_parameters() if any(mark in name for mark in marks)}
