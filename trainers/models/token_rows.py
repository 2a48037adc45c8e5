"""Training single rows of the embeddings and the head under LoRA: those of tokens that the model has never learned.

A layer keeps its class and its frozen matrix, and gains a trained delta for each row. peft's own wrapper would copy the
whole matrix in every pass, and hide the head from the tiled kernel. Adapters are saved in peft's format.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainers.kernels.compiling import without_autocast
from trainers.models.structure import name_of

_UNTRAINED = 0.08  # of the usual distance between rows. SmolLM2's stop token has 0.15, and its unused ones under 0.02.
_STORED = "base_model.model.{}.token_adapter.trainable_tokens_delta"  # despite its name, this holds whole rows
_WHOLE = "base_model.model.{}.weight"


def untrained(table: Tensor, tokens: Sequence[int]) -> list[int]:
    """The tokens whose row is close to zero, to the mean or to another row, as the rows of unused tokens are."""
    rows = table[list(tokens)].float()
    marks = torch.stack([rows.new_zeros(rows.shape[1]), table.mean(0, dtype=torch.float32)])
    distances = torch.cat([torch.cdist(rows, part.float()) for part in (*table.split(4096), marks)], 1)
    is_near = distances.kthvalue(2).values < _UNTRAINED * distances.median(1).values  # the nearest is the row itself
    return [token for token, near in zip(tokens, is_near, strict=True) if near]


def delta_of(layer: nn.Module | None) -> Tensor | None:
    """[ids, width] what training adds to some rows of a layer's matrix."""
    return getattr(layer, "rows_lora_delta", None)


def train_rows(model: PreTrainedModel, layer: Any, tokens: Sequence[int], values: Tensor | None = None) -> None:
    """Also train these rows of a layer, from `values` or from their current values. A tied head shares them."""
    weight, before, head = layer.weight, delta_of(layer), model.get_output_embeddings()
    earlier = [] if before is None else layer.rows_lora_ids.tolist()
    ids = list(dict.fromkeys([*earlier, *tokens]))
    if not ids:
        return
    delta = weight.new_zeros((len(ids), weight.shape[1]), dtype=torch.float32)
    if before is not None:
        delta[: len(earlier)] = before.detach()
    if values is not None and not weight.is_meta:
        delta[[ids.index(token) for token in tokens]] = values.to(delta) - weight.detach()[list(tokens)]
    follows = head is not layer and isinstance(head, nn.Linear) and head.weight is weight and delta_of(head) is before
    trained = nn.Parameter(delta)
    for part in (layer, head) if follows else (layer,):
        if before is None:
            part.register_forward_hook(_add_to_embeddings if isinstance(part, nn.Embedding) else _add_to_logits)
        # "lora_" in the name marks an adapter's weight. The name lacks ".lora_", which marks one that vLLM can load.
        part.rows_lora_delta = trained
        device = "cpu" if weight.is_meta else weight.device
        part.register_buffer("rows_lora_ids", torch.tensor(ids, device=device), persistent=False)


@torch.no_grad()
def set_rows(model: PreTrainedModel, rows: Sequence[tuple[str, list[int], Tensor]]) -> None:
    """Set the trained rows to those of `take_stored_rows`, in place. Any others are saved within their matrix."""
    for _, layer in layers_with_rows(model):
        layer.rows_lora_delta.zero_()
    for name, tokens, values in rows:
        layer = model.get_submodule(name)
        delta, ids = layer.rows_lora_delta, layer.rows_lora_ids.tolist()
        delta[[ids.index(token) for token in tokens]] = (values.to(delta.device) - layer.weight[tokens]).to(delta.dtype)


def _add_to_embeddings(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    if (delta := delta_of(layer)) is None:
        return output
    with without_autocast(output):
        added = (inputs[0][..., None] == layer.rows_lora_ids).float() @ delta.float()
    return output + (added * getattr(layer, "embed_scale", 1)).to(output.dtype)


def _add_to_logits(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    if (delta := delta_of(layer)) is None:
        return output
    with without_autocast(output):
        return output.index_add_(-1, layer.rows_lora_ids, (inputs[0].float() @ delta.float().T).to(output.dtype))


def layers_with_rows(model: PreTrainedModel) -> Iterator[tuple[str, Any]]:
    """The layers that have trained rows, by name. A head that shares the embeddings' is not listed."""
    seen: set[Tensor] = set()
    for name, layer in model.named_modules():
        if (delta := delta_of(layer)) is not None and delta not in seen:
            seen.add(delta)
            yield name, layer


@torch.no_grad()
def merge_rows(model: PreTrainedModel) -> None:
    """Add the trained rows to their matrices, which become fp32."""
    for _, layer in layers_with_rows(model):
        layer.weight.data = layer.weight.to(torch.float32, copy=True)
        layer.weight.index_add_(0, layer.rows_lora_ids, layer.rows_lora_delta.float())
    for layer in model.modules():
        if delta_of(layer) is not None:
            layer.rows_lora_delta = None


@torch.no_grad()
def rows_for_peft(model: PreTrainedModel, saved: dict[str, Tensor]) -> tuple[dict[str, list[int]], dict[str, Tensor]]:
    """peft's `trainable_token_indices` for the trained rows, and a saved adapter's tensors with those rows.

    If a whole matrix is saved, its rows are merged into it, as peft cannot load both under the plain name.
    """
    tensors, indices = {name: tensor for name, tensor in saved.items() if "rows_lora_" not in name}, {}
    for name, layer in model.named_modules():
        if (delta := delta_of(layer)) is not None and (key := _WHOLE.format(name)) in tensors:
            ids = layer.get_buffer("rows_lora_ids").cpu()
            tensors[key] = tensors[key].float().index_add(0, ids, delta.float().cpu())
    for name, layer in layers_with_rows(model):
        if _WHOLE.format(name) not in tensors:
            indices[name] = layer.rows_lora_ids.tolist()
            tensors[_STORED.format(name)] = (layer.weight[layer.rows_lora_ids].float() + layer.rows_lora_delta).cpu()
    return indices, tensors


def take_stored_rows(
    model: PreTrainedModel, indices: list[int] | dict[str, list[int]] | None, tensors: dict[str, Tensor]
) -> list[tuple[str, list[int], Tensor]]:
    """Remove the trained rows from a saved adapter's tensors, and return each layer's name, ids and rows."""
    if not indices:
        return []
    by_name = indices if isinstance(indices, dict) else {name_of(model.get_input_embeddings(), model): indices}
    found = [
        (name, ids, tensors[_STORED.format(name)])
        for name, _ in model.named_modules()
        for end, ids in by_name.items()
        if name.endswith(end) and _STORED.format(name) in tensors
    ]
    for key in [key for key in tensors if ".token_adapter." in key]:
        tensor = tensors.pop(key)
        if ".token_adapter.base_layer." in key:  # a whole matrix that was saved with them
            tensors[key.replace(".token_adapter.base_layer.", ".")] = tensor
    return found
