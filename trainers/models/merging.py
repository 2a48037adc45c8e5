"""A trained model's final weights: adapters are merged, and weights are rounded to the saved type."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainers.models.blockwise import separate_blocks
from trainers.models.quantized_linear import make_plain
from trainers.models.structure import weights_kept_in_fp32
from trainers.models.token_rows import delta_of, merge_rows

if TYPE_CHECKING:
    from peft import PeftModel

_PIECE = 2**20


@dataclass
class Rounding:
    """Rounds weights, and measures how much of their learned change survives.

    The surviving change is the rounded weights minus the rounded starting weights, projected on the true change.
    """

    dtype: torch.dtype
    learned: float = 0.0
    kept: float = 0.0

    @property
    def lost(self) -> float:
        return min(max(1 - self.kept / self.learned, 0.0), 1.0) if self.learned else 0.0

    def apply(self, weight: Tensor, start: Tensor | None) -> None:
        rounded = weight.data.to(self.dtype)
        if start is not None and self.dtype != torch.float32:
            pieces = (tensor.flatten().split(_PIECE) for tensor in (weight.data, rounded, start))
            for exact, near, before in zip(*pieces, strict=True):
                change = exact.float() - before
                self.learned += change.dot(change).item()
                self.kept += change.dot(near.float() - before.to(self.dtype)).item()
        weight.data = rounded


def round_weights(model: PreTrainedModel, rounding: Rounding, start: PreTrainedModel | None) -> None:
    """Round a model that has no adapters. To measure what rounding loses, pass the untrained model as `start`."""
    exact = weights_kept_in_fp32(model)
    for name, weight in model.named_parameters():
        if weight not in exact:
            rounding.apply(weight, start.get_parameter(name).data if start and weight.requires_grad else None)


def merged(adapted: "PeftModel", rounding: Rounding | None = None) -> PreTrainedModel:
    """The model with its adapters merged. The adapters cannot be used afterwards."""
    *_, model = merged_parts(adapted, rounding or Rounding(adapted.get_base_model().dtype))
    return model


@torch.no_grad()
def merged_parts(
    adapted: "PeftModel", rounding: Rounding, fetch: Callable[[nn.Module], None] = lambda block: None
) -> Iterator[Any]:
    """Fetch, merge and yield each of the `separate_blocks`. Then merge the remainder, and yield the plain model.

    Merging is in fp32. A quantized matrix is first dequantized, to exactly the values that training saw.
    """
    model = adapted.get_base_model()
    exact = weights_kept_in_fp32(model)
    for block in separate_blocks(model):
        fetch(block)
        _merge(block, rounding, exact)
        _unwrap(block)
        exact.update(block.parameters())  # as they are rounded already
        yield block
    _untie_adapted_embeddings(model)
    merge_rows(model)
    _merge(model, rounding, exact)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged")
        model = adapted.merge_and_unload()  # this also installs a trained head
    yield model


def _merge(part: nn.Module, rounding: Rounding, exact: set[Tensor]) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer

    make_plain(part)
    layers = [layer for layer in part.modules() if isinstance(layer, BaseTunerLayer) and not layer.merged]
    weights = [weight for name, weight in part.named_parameters() if "lora_" not in name]
    changing = {weight for layer in layers for weight in layer.get_base_layer().parameters()}
    starts = {weight: weight.data for weight in weights if weight in changing}
    for weight in starts:
        weight.data = weight.data.to(torch.float32, copy=True)
    for layer in layers:
        layer.float().merge()
    for weight in (weight for weight in weights if weight not in exact):
        rounding.apply(weight, starts.get(weight))


def _unwrap(part: Any) -> None:
    """Replace peft's merged layers by the plain ones. peft itself does that only for a whole model."""
    for name, layer in list(part.named_children()):
        is_tuner = hasattr(layer, "base_layer")  # any other wrapper holds a trained copy, which `merge` selects
        if hasattr(layer, "unload_and_optionally_merge_module"):
            layer = layer.unload_and_optionally_merge_module(merge=not is_tuner, safe_merge=False, adapter_names=None)
        elif is_tuner:
            layer = layer.get_base_layer()
        setattr(part, name, layer)
        _unwrap(layer)


def _untie_adapted_embeddings(model: PreTrainedModel) -> None:
    """Give the head its own matrix, if it shares the embeddings' and one of the two has an adapter."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    embeddings, head = (getattr(layer, "base_layer", layer) for layer in layers)
    differ = layers != [embeddings, head] or delta_of(head) is not delta_of(embeddings)
    if head is not None and head.weight is embeddings.weight and differ:
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
