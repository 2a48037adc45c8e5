"""Writes the policy as files that vLLM can load: its adapter, or its full weights.

The model is not modified. Every rank must call a writer, because the weights may be sharded. Rank 0 writes the files.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from data.errors import Halted, first_line
from data.storage import is_write_failure
from trainers.distributed.sharding import full_tensor, gather_state, is_sharded
from trainers.models import adapters
from trainers.models.adapter_base import WEIGHTS
from trainers.models.leftovers import copy_stored_names
from trainers.models.merging import Rounding, merged
from trainers.models.quantized_experts import QuantizedStack, dequantized_stacks
from trainers.models.quantized_linear import QuantizedLinear
from trainers.models.structure import routers
from trainers.scoring.loaded import LoadedModel

_WRITERS = 4  # threads, which safetensors lets run side by side


def adapted_layers(model: PreTrainedModel) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "base_layer")}


def merge_reason(model: PreTrainedModel) -> str | None:
    """The reason why the adapter must be merged before it is sent, or None. The model may be on the meta device."""
    settings, layers = model.peft_config["default"], adapted_layers(model)
    if any(weight.requires_grad and ".lora_" not in name for name, weight in model.named_parameters()):
        return "embeddings or other full layers are trained too"
    is_variant = any(getattr(layer, "lora_variant", True) for layer in layers.values())
    if is_variant or settings.lora_bias or settings.init_lora_weights not in (True, False, "gaussian"):
        return "it is not a plain LoRA"
    unsupported = {model.get_output_embeddings(), *routers(model)}
    for name, layer in layers.items():
        if not isinstance(layer.base_layer, nn.Linear) or layer in unsupported or ".experts." in name:
            return f"{name} is not a plain linear layer"
    return None


def write_adapter(model: LoadedModel, folder: Path) -> None:
    bare = model.scorer.model
    tensors = {
        f"base_model.model.{name.replace('.default.', '.')}": full_tensor(weight.detach())
        for name, weight in bare.named_parameters()
        if ".lora_" in name
    }

    def write() -> None:
        bare.peft_config["default"].save_pretrained(str(folder))
        _save(tensors, folder / WEIGHTS)

    _write_on_main(model, folder, write)


def write_weights(model: LoadedModel, folder: Path, dtype: torch.dtype, *, with_adapter: bool) -> None:
    """Write the full weights, with matrices in `dtype`. An adapter is merged in if `with_adapter`, else left out.

    Each block has a file, which a thread writes while the next blocks are copied from the device. So without an
    adapter, the host holds only a few blocks at a time.
    """
    bare, files, saves = model.scorer.model, dict[str, str](), list[Future[None]]()

    def save(plain: PreTrainedModel, state: dict[str, Tensor]) -> None:
        names = {tensor: name for name, tensor in reversed(state.items())}  # a tied head is stored as embeddings
        stored = {name: tensor.detach() for tensor, name in names.items()}
        stored |= {name: tensor.to(dtype) for name, tensor in stored.items() if _is_downcast(tensor, dtype)}
        stored, file = revert_weight_conversion(plain, stored), f"model-{len(saves):05}.safetensors"
        files.update(dict.fromkeys(stored, file))
        saves.append(threads.submit(_save, stored, folder / file))
        wait(saves[:-_WRITERS])

    def finish() -> None:
        plain = bare
        if gathered:
            twin = model.empty_twin()
            adapters.unwrap_peft(twin).load_state_dict(gathered, assign=True)
            gathered.clear()  # so that merging frees each matrix that it replaces
            plain = merged(twin, Rounding(dtype)) if with_adapter else twin.unload()
            copy_stored_names(bare, plain)
            for block in _by_block(plain.state_dict(keep_vars=True)):
                save(plain, block)
        plain.config.to_json_file(folder / "config.json")
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps({"metadata": {}, "weight_map": files}))
        for each in saves:
            each.result()

    _write_on_main(model, folder, lambda: None)  # this makes the folder
    adapted, gathered = bool(adapted_layers(bare)), dict[str, Tensor]()
    with ThreadPoolExecutor(_WRITERS) as threads:
        for block in _gather_blocks(model, None if adapted else dtype):
            if adapted:
                gathered |= block
            else:
                save(bare, block)
        _write_on_main(model, folder, finish)


def _by_block(state: dict[str, Tensor]) -> Iterable[dict[str, Tensor]]:
    """A part for each numbered layer, and one for the rest. Tied weights stay in one part."""
    parts: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    homes: dict[Tensor, str] = {}
    for name, tensor in state.items():
        layer = re.match(r".*?\.\d+\.", name)
        parts[homes.setdefault(tensor, layer[0] if layer else "")][name] = tensor
    return parts.values()


def _gather_blocks(model: LoadedModel, dtype: torch.dtype | None) -> Iterator[dict[str, Tensor]]:
    """The model's state as new parameters on rank 0's CPU, dequantized. Other ranks take part, and get nothing."""
    bare, main = model.scorer.model, model.ranks.main
    if not main and not is_sharded(model.scorer):
        return
    quantized = {name: layer for name, layer in bare.named_modules() if isinstance(layer, QuantizedLinear)}
    stacks = tuple(f"{name}." for name, layer in bare.named_modules() if isinstance(layer, QuantizedStack))
    for block in _by_block(bare.state_dict(keep_vars=True)):
        owners = {name: name.rpartition(".")[0] for name in block}
        state = {name: block[name] for name in block if owners[name] not in quantized or name.endswith(".bias")}
        state = {name: tensor for name, tensor in state.items() if not name.startswith(stacks)}
        casts = {tensor: dtype for tensor in state.values() if dtype and _is_downcast(tensor, dtype)}
        tensors = gather_state(state, torch.device("cpu") if main else None, casts)
        for name in quantized.keys() & owners.values():
            weight = quantized[name].plain().get_parameter("weight")
            tensors[f"{name}.weight"] = nn.Parameter(weight.cpu(), requires_grad=False)
        if main:
            yield tensors
    for name, stack in dequantized_stacks(bare):
        yield {name: nn.Parameter(stack.cpu(), requires_grad=False)}


def _is_downcast(tensor: Tensor, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and tensor.ndim > 1 and tensor.is_floating_point()


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file, {"format": "pt"})
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors makes it private, but another user may run the server


def _write_on_main(model: LoadedModel, folder: Path, write: Callable[[], None]) -> None:
    def checked() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write()
        except Exception as error:
            if not is_write_failure(error):
                raise
            raise Halted(
                f"The weights for the vLLM server could not be written to {folder}: {first_line(error)}. "
                "Free some disk space, or set sampling.folder to another folder."
            ) from error

    model.ranks.on_main(checked)
