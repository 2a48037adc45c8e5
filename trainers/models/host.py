"""Brings the parts of a trained model to the host, to be saved."""

import logging
from functools import cached_property

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from data.errors import UserError
from trainers.models import tiny
from trainers.models.blockwise import merges_by_block, separate_blocks, tensors_of
from trainers.models.builder import ModelBuilder
from trainers.models.precision import saved_dtype
from trainers.models.quantization import NONE, published_kind
from trainers.models.quantized_linear import weight_count
from trainers.models.stored_parts import StoredParts
from trainers.models.structure import is_reward_model

log = logging.getLogger("preftune")


class HostParts:
    """Under LoRA, a base that was rounded to the compute precision gets its stored weights back on the way.

    Those are its master weights, as in full training. They may hold small changes that an earlier run has learned.
    """

    def __init__(self, model: PreTrainedModel, builder: ModelBuilder) -> None:
        self.model, self.builder, self.blocks = model, builder, separate_blocks(model)
        self.by_block = bool(builder.lora.rank) and merges_by_block(weight_count(model))

    def fetch_resident(self) -> None:
        """Fetch what stays on the host: the remainder, and unless `by_block`, the blocks too."""
        for part in (self.model, *([] if self.by_block else self.blocks)):
            self.fetch(part)

    def fetch(self, part: nn.Module) -> None:
        """`part` is one of `blocks`, or the model itself for the remainder."""
        is_block = part is not self.model
        own = set(tensors_of(part, () if is_block else self.blocks))
        for tensor in own:
            tensor.grad, tensor.data = None, tensor.data.cpu()
        if not (source := self._source):
            return
        twin = source.blocks[self.blocks.index(part)] if is_block else source.model
        with source.loaded(twin):
            stored = twin.state_dict()
            for name, weight in (*part.named_parameters(), *part.named_buffers()):
                found = stored.get(name.replace(".base_layer", ""))
                is_frozen = weight in own and weight.is_floating_point() and not weight.requires_grad
                if is_frozen and found is not None and not found.is_meta:
                    weight.data = _unrounded(weight.data, found, self.builder.precision)

    @cached_property
    def _source(self) -> StoredParts | None:
        """The base's files, if they hold more bits than training did and the saved model can keep them."""
        builder, source = self.builder, self.builder.source
        is_plain = builder.lora.rank and builder.weight_format == NONE and source.path != tiny.NAME
        if not is_plain or builder.precision == torch.float32 or saved_dtype(builder.config) != torch.float32:
            return None
        try:
            config = source.config()
            stored = source.stored_dtype() or config.dtype  # the files may also hold masks, as Pythia's do
            if published_kind(config) != NONE or stored in (None, torch.bfloat16, builder.precision):
                return None
            head = {"num_labels": 1} if is_reward_model(self.model) else {}
            kind = "SequenceClassification" if head else "CausalLM"
            parts = StoredParts(source, kind, text_only=builder.version == 1, **head)
            if len(parts.blocks) != len(self.blocks):
                raise UserError(f"{source.path} now holds another model.")
            return parts
        except UserError as error:
            log.warning(f"The adapter is merged into its base as that was rounded for training. {error}")
            return None


def _unrounded(held: Tensor, stored: Tensor, precision: torch.dtype) -> Tensor:
    """`held` in fp32, with each stored number that it was rounded from. The rows of new tokens have none."""
    exact, count = held.to(torch.float32, copy=True), min(held.numel(), stored.numel())
    known, stored = exact.view(-1)[:count], stored.reshape(-1)[:count]
    torch.where(stored.to(precision) == held.reshape(-1)[:count], stored, known, out=known)
    return exact
