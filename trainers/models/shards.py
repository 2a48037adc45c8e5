"""Writes a model as `save_pretrained` does, but with a file for each part, which is freed once it is written."""

import json
from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from trainers.models.blockwise import release
from trainers.models.structure import name_of


def save_shards(model: PreTrainedModel, parts: Iterable[nn.Module], count: int, folder: Path) -> None:
    """`parts` gives `count` parts, each as it is to be saved. The last is the model itself, which keeps its weights."""
    files: dict[str, str] = {}
    sizes = {"total_parameters": 0, "total_size": 0}
    done = set(model._keys_to_ignore_on_save or ())

    def write(part: nn.Module, file: str) -> None:
        state = part.state_dict(prefix="" if part is model else f"{name_of(part, model)}.")
        state = {name: tensor for name, tensor in state.items() if name not in done}
        done.update(state)
        state = revert_weight_conversion(model, remove_tied_weights_from_state_dict(state, model))
        save_file({name: tensor.contiguous() for name, tensor in state.items()}, folder / file, {"format": "pt"})
        files.update(dict.fromkeys(state, file))
        sizes["total_parameters"] += sum(weight.numel() for weight in part.parameters())
        sizes["total_size"] += sum(tensor.nbytes for tensor in state.values())

    for number, part in enumerate(parts, 1):
        write(part, f"model-{number:05}-of-{count:05}.safetensors")
        if part is not model:
            release(part)
    model.save_pretrained(
        folder, state_dict={}, variant="none"
    )  # the config. Without a variant, it deletes the shards.
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps({"metadata": sizes, "weight_map": files}, indent=2))
