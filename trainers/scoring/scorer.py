"""The scorer takes a batch and returns one fp32 score for each response."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from data.batching.batches import Batch, PackedBatch, PaddedBatch, make_batch
from data.errors import UserError
from data.examples import Example
from trainers.kernels.attention import SegmentAttention
from trainers.kernels.casts import autocast_to, keeping_casts
from trainers.kernels.compiling import without_autocast
from trainers.kernels.graphs import GraphPool
from trainers.kernels.head import Kernels, LogitTransform, keep_output_in_fp32, token_log_probs
from trainers.kernels.mixers import Mixer, owns_convolution
from trainers.kernels.packing import NAME, AttentionCall, MixerCall, Packing, current_packing, packed_as
from trainers.models.structure import body, is_multimodal, is_reward_model, language_model, name_of
from trainers.patches.upcasting import NARROW, saving_narrow_weights, upcast_layers, upcast_weights
from trainers.scoring.balance import Routing, balance_losses, recorded_routing
from trainers.scoring.vision import Vision

# Computes a custom output from a forward pass, in place of the scores. Its last dimension is the scored tokens.
Reading = Callable[["Scorer", Batch], Tensor]


@dataclass
class SamplingProofs:
    """Whether each of the sampler's fast paths works, or None before it is tried. Copies of a model share them."""

    continuous: bool | None = None  # continuous batching
    continues: bool | None = None  # the cache of earlier turns


class Scorer(nn.Module):
    """Scores each response of a batch: by its trained tokens' log-probability, or by a reward model's head at its end.

    This is the root that DDP and FSDP wrap, head included. The model stays in eval mode, which turns
    every kind of dropout off, except that of `dropping`.
    """

    def __init__(self, model: PreTrainedModel, precision: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.model = model.eval()
        self.precision = precision
        self.packed = False
        # The probes and the fast paths set these as the model loads.
        self.logits: LogitTransform | None = None  # if this is known, the head is computed in tiles
        self.attention_calls: list[AttentionCall] = []
        self.attention, self.kernels = SegmentAttention, Kernels()
        self.trims = False  # whether the last feed-forward layer skips the tokens that are not scored
        self.fused_mixers: set[MixerCall] = set()  # all the calls of convolutions and delta rules, if they are fused
        self.sampling = SamplingProofs()
        self.captures: bool | None = None  # whether CUDA graphs of training passes work, or None before they are tried
        self.captures_decoding: bool | None = None
        self.decoding_graphs: GraphPool | None = None
        self.dropouts: list[nn.Module] = []  # those of `model.lora.dropout`
        self.vision: Vision | None = None  # if the model takes images
        self._own_attention = model.config._attn_implementation
        self._body = name_of(body(model), model)
        if precision != torch.float32 and not is_reward_model(model):
            keep_output_in_fp32(model.get_output_embeddings())
        narrow = [weight for weight in model.parameters() if weight.dtype in NARROW]
        if any(weight.requires_grad or precision == torch.float32 for weight in narrow):
            upcast_layers(model)

    def for_sampling(self, model: PreTrainedModel) -> "Scorer":
        """A scorer for another copy of this model, which reuses this one's probe results."""
        twin = Scorer(model, self.precision)
        twin.set_packed(self.packed)
        twin.logits, twin.attention, twin.sampling = self.logits, self.attention, self.sampling
        twin.vision = self.vision and self.vision.for_copy(model)
        return twin

    def set_packed(self, packed: bool) -> None:
        """Switch the model's attention. The change persists, as checkpointed layers rerun after `forward` returns."""
        config = self.model.config
        parts = (getattr(config, name, None) for name in config.sub_configs)
        towers = [(part, part._attn_implementation) for part in parts if part and part is not config.get_text_config()]
        config._attn_implementation = NAME if packed else self._own_attention
        for part, own in towers if is_multimodal(config) else ():
            part._attn_implementation = own
        self.packed = packed
        for module in filter(owns_convolution, language_model(self.model).modules()) if packed else ():
            if not isinstance(module.forward, Mixer):
                module.forward = Mixer(module, passes_state=False)

    @contextmanager
    def plain(self) -> Iterator[PreTrainedModel]:
        """Yield the model with its own attention, for `generate`."""
        packed = self.packed
        self.set_packed(False)
        try:
            yield self.model
        finally:
            self.set_packed(packed)

    @contextmanager
    def dropping(self) -> Iterator[None]:
        """A context for training passes, in which the adapters' dropout is on."""
        try:
            for layer in self.dropouts:
                layer.train()
            yield
        finally:
            for layer in self.dropouts:
                layer.eval()

    @property
    def body(self) -> PreTrainedModel:
        return self.model.get_submodule(self._body)

    def batch_of(self, examples: Sequence[Example], *, whole: bool = False) -> Any:
        """The examples as one batch in this scorer's layout, on its device."""
        return make_batch(examples, self.packed, whole).to(self.model.device)

    def packing_of(self, batch: PackedBatch, *, trim: bool = True) -> Packing:
        needed = batch.needed if trim and self.trims else None
        attention = self.attention(batch.forest)
        return Packing(batch.forest, batch.position_ids[0], attention, needed, fuses_mixers=bool(self.fused_mixers))

    def forward(
        self, batch: Batch, packing: Packing | None = None, *, with_balance: bool = False, read: Reading | None = None
    ) -> Tensor:
        """[responses] scores, or the output of `read`. `with_balance` adds a row of load-balancing losses."""
        if isinstance(batch, PackedBatch):
            packing = packing or self.packing_of(batch, trim=not with_balance)
        saving = saving_narrow_weights(self.model) if self.precision == torch.float32 else nullcontext()
        recording = recorded_routing(self.model) if with_balance else nullcontext(list[Routing]())
        with self.autocast(), saving:
            if isinstance(batch, PackedBatch) and packing and batch.sequences:
                depths = (segment.depth for segment in batch.forest.segments)
                packing.images = self.require_vision().in_row(list(zip(batch.sequences, depths, strict=True)))
            with packed_as(packing), recording as records:
                scores = read(self, batch) if read else self._scores(batch)
        if self.vision and torch.is_grad_enabled() and (trained := self.vision.trained_weights):
            # Every rank must have a gradient for the same weights, with or without an image.
            scores = scores + 0 * sum(weight.flatten()[0] for weight in trained)
        if not with_balance:
            return scores
        balances = balance_losses(records, batch.paths, self.model.config.get_text_config())
        return torch.vstack([scores, balances[batch.owners] if read else balances])

    def final_states(self, batch: Batch, places: Tensor) -> Tensor:
        """The final hidden states at some places of a batch. Like `all_logits`, it must be called inside `forward`."""
        states = batch.states if isinstance(batch, PackedBatch) else None
        if states is None:
            with self._inputs(batch) as inputs:
                states = self.body(**inputs).last_hidden_state
        return states.flatten(0, 1).index_select(0, places)

    def all_logits(self, batch: Batch) -> Tensor:
        """[scored, vocabulary] from the model's own head."""
        with self._inputs(batch) as inputs:
            return self.model(**inputs).logits.flatten(0, 1).index_select(0, batch.predictors).float()

    def require_vision(self) -> Vision:
        if not self.vision:
            raise UserError(
                f"The data have images, and {self.model.name_or_path} as a {type(self.model).__name__} takes only "
                "text. Name a vision model, or set data.columns.images=none."
            )
        return self.vision

    @contextmanager
    def _inputs(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """The model's arguments, in the context that any images need."""
        inputs: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if not isinstance(batch, PaddedBatch):
            packing = current_packing()
            assert packing
            with self._showing(packing):
                yield inputs | {"position_ids": packing.position_ids}
        elif batch.sequences:
            with self.require_vision().plain_inputs(batch.sequences, batch.input_ids) as images:
                yield inputs | {"attention_mask": batch.attention_mask} | images
        else:
            yield inputs | {"attention_mask": batch.attention_mask}

    def _showing(self, packing: Packing) -> AbstractContextManager[None]:
        return self.require_vision().showing(packing.images) if packing.images else nullcontext()

    def _scores(self, batch: Batch) -> Tensor:
        if is_reward_model(self.model):
            hidden = self.final_states(batch, batch.ends)
            with without_autocast(hidden), upcast_weights(list(self.model.score.modules())):
                return self.model.score(hidden.float())[:, 0]
        if self.logits:
            hidden = self.final_states(batch, batch.predictors).to(self.precision)
            head = self.model.get_output_embeddings()
            log_probs = token_log_probs(hidden, head, batch.targets, self.logits, self.kernels)
        else:
            log_probs = -nn.functional.cross_entropy(self.all_logits(batch), batch.targets, reduction="none")
        return log_probs.new_zeros(len(batch.ends)).index_add(0, batch.owners, log_probs)

    def next_logits(self, ids: Tensor, packing: Packing, predictors: Tensor) -> Tensor:
        """The logits at some places of one packed row, for sampling."""
        assert self.logits
        inputs = {"input_ids": ids[None], "position_ids": packing.position_ids, "use_cache": False}
        with self.autocast(keep_casts=True), packed_as(packing), self._showing(packing):
            hidden = self.body(**inputs).last_hidden_state[0].index_select(0, predictors)
            return self.logits.of(self.model.get_output_embeddings()(hidden))

    @contextmanager
    def autocast(self, keep_casts: bool = False) -> Iterator[None]:
        """A context that computes in the scorer's precision.

        With `keep_casts`, each weight's cast is cached until the outermost such context ends.
        """
        keeping = keeping_casts() if keep_casts else nullcontext()
        with autocast_to(self.precision, self.model.device, keep_casts), keeping:
            yield
