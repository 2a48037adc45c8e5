"""Images in a packed row, each encoded once.

An image goes through the model's own forward pass alone, and that pass is stopped as it reaches the language model.
What it would have passed on is the image's encoding, which is then written into the inputs of any row that has the
image. So no family needs code for its tower or its projector.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from data import image_store
from data.batching.batches import to_device
from data.errors import UserError
from data.images import Image, has_images, images_in
from data.tokens.images import ImageFormat
from trainers.kernels.packing import CannotPack, RowImages
from trainers.models.image_cache import Encoding, ImageCache
from trainers.models.structure import body, language_model, vision_parts
from trainers.runtime.weights import digest_weights

Inputs = dict[str, Any]
_MAX_SHIFTS = 100_000


class _Reached(Exception):
    """Stops a forward pass at the language model, and holds that model's arguments."""


def _stop(layer: nn.Module, args: Any, kwargs: Inputs) -> None:
    raise _Reached(kwargs)


class Vision:
    """One model's side of images. Under FSDP, its methods need the root's weights, so `Scorer.forward` calls them."""

    def __init__(self, model: PreTrainedModel, images: ImageFormat, cache: ImageCache) -> None:
        self.model, self.images, self.cache = model, images, cache
        self.can_pack = False  # until a proof has shown it
        self._body, self._text = body(model), language_model(model)
        self._parts = vision_parts(model)
        self._placeholder = getattr(model.config, "image_token_id", None)
        self._shifts: dict[Image, int] = {}
        self._fingerprint: str | None = None

    def for_copy(self, model: PreTrainedModel) -> "Vision":
        twin = Vision(model, self.images, self.cache)
        twin.can_pack, twin._shifts = self.can_pack, self._shifts
        return twin

    @property
    def trained_weights(self) -> list[Tensor]:
        return [weight for weight in self._weights if weight.requires_grad]

    @property
    def _weights(self) -> list[Tensor]:
        return [weight for part in self._parts for weight in part.parameters()]

    def in_row(self, pieces: Sequence[tuple[list[int], int]], shifts: Sequence[int] = ()) -> RowImages:
        """The images of a packed row that holds the tokens of each sequence from its index on, one after another.

        After those come single tokens of text, each with the `shift_of` its sequence.
        """
        if not self.can_pack:
            raise UserError(f"{type(self.model).__name__} cannot take images when packed. Set train.layout=padded.")
        size = sum(len(ids) - start for ids, start in pieces)
        offsets = torch.tensor([0] * size + list(shifts)).repeat(3, 1)
        encodings, places, features, first = dict[Image, Encoding](), list[Tensor](), list[Tensor](), 0
        for ids, start in pieces:
            own, first = offsets[:, first : first + len(ids) - start], first + len(ids) - start
            for at, image in images_in(ids):
                if at >= start:
                    found = encodings[image] = encodings.get(image) or self._encoding(image)
                    count = min(image.length, len(ids) - at)  # a sequence's last token may be left out
                    places.append(found.places[found.places < count] + first - len(ids) + at)
                    features.append(to_device(found.features[:, : len(places[-1])], self.model.device))
                    if found.positions is not None:
                        own[:, at - start : at - start + count] += found.positions[:, :count] - torch.arange(count)
                own[:, max(0, at + image.length - start) :] += self._shift(image)
        joined = torch.cat(features, 1) if features else None
        moved = to_device(offsets, self.model.device) if self._has_axes else None
        return RowImages(torch.cat(places) if places else offsets.new_zeros(0), joined, moved, self._two_way_layers)

    def shift_of(self, ids: list[int]) -> int:
        """What a sequence's images add to the rotary position of its next token."""
        return sum(self._shift(image) for _, image in images_in(ids))

    @contextmanager
    def showing(self, row: RowImages) -> Iterator[None]:
        """A context in which the language model reads the row's features in place of their placeholders."""

        def replace(layer: nn.Module, args: Any, kwargs: Inputs) -> tuple[Any, Inputs]:
            assert row.features is not None
            embeddings, places = kwargs["inputs_embeds"], to_device(row.places, row.features.device)
            first, *deeper = row.features.to(embeddings.dtype)
            kwargs = kwargs | {"inputs_embeds": embeddings.index_copy(1, places, first[None])}
            if deeper:
                mask = embeddings.new_zeros(embeddings.shape[:2], dtype=torch.bool).index_fill_(1, places, True)
                kwargs |= {"visual_pos_masks": mask, "deepstack_visual_embeds": deeper}
            return args, kwargs

        with nullcontext() if row.features is None else self._text.register_forward_pre_hook(replace, with_kwargs=True):
            yield

    @contextmanager
    def plain_inputs(self, rows: Sequence[list[int]], ids: Tensor, side: str = "right") -> Iterator[Inputs]:
        """The model's own arguments for sequences with images, from their padded `ids`. Each image is encoded anew."""
        shown = {number: images_in(row) for number, row in enumerate(rows) if has_images(row)}
        pictures = [[image_store.picture_of(image.digest) for _, image in own] for own in shown.values()]
        inputs = self.images.inputs(pictures, text="a")
        theirs, is_image = inputs.pop("input_ids"), torch.zeros(ids.shape, dtype=torch.bool)
        inputs.pop("attention_mask", None)
        by_token = {name: value for name, value in inputs.items() if _is_by_token(name, value, theirs)}
        inputs |= {name: value.new_zeros(*ids.shape, *value.shape[2:]) for name, value in by_token.items()}
        for line, (number, own) in zip(range(len(theirs)), shown.items(), strict=True):
            row, first = rows[number], 0 if side == "right" else ids.shape[1] - len(rows[number])
            sources = _matching_places(row, own, theirs[line].tolist())
            for name, value in by_token.items():
                inputs[name][number, first : first + len(row)] = value[line, sources]
            for at, image in own:
                is_image[number, first + at : first + at + image.length] = True
        if self._placeholder is not None:  # the model may have sampled one, which has no features
            ids = ids.masked_fill((ids == self._placeholder) & ~to_device(is_image, ids.device), 0)
        try:
            yield self._on_device(inputs) | {"input_ids": ids}
        finally:
            self._forget_positions()

    @property
    def _has_axes(self) -> bool:
        return hasattr(self._body, "get_rope_index")

    @property
    def _two_way_layers(self) -> frozenset[int]:
        """The layers in which an image's tokens also attend to its later ones."""
        text = self.model.config.get_text_config()
        if self.model.config.model_type == "gemma3":
            return frozenset(range(text.num_hidden_layers))
        is_two_way = getattr(text, "use_bidirectional_attention", None) == "vision"
        return frozenset(at for at, kind in enumerate(text.layer_types if is_two_way else ()) if "sliding" in kind)

    def _shift(self, image: Image) -> int:
        if self._has_axes and image not in self._shifts:
            with torch.no_grad():
                self._encoding(image)
        return self._shifts.get(image, 0)

    def _encoding(self, image: Image) -> Encoding:
        if self.trained_weights:
            self._fingerprint, found = None, self._encode(image)
        else:
            copies = (weight.clone() for weight in self._weights)  # FSDP could not free a weight that NumPy has seen
            self._fingerprint = self._fingerprint or digest_weights(copies, self.model.config.model_type)
            device = self.model.device.type
            precision = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            if not (found := self.cache.get(key := (f"{self._fingerprint} {precision}", image))):  # type: ignore[assignment]
                with torch.no_grad():
                    self.cache.add(key, found := self._encode(image))
        if self._has_axes:
            if len(self._shifts) > _MAX_SHIFTS:
                self._shifts.clear()
            self._shifts[image] = found.shift
        return found

    def _encode(self, image: Image) -> Encoding:
        inputs = self.images.inputs([[image_store.picture_of(image.digest)]])
        ids, wanted = inputs["input_ids"][0].tolist(), self.images.expansion(image.digest).ids
        if len(wanted) != image.length:
            raise UserError(_OTHER_PROCESSOR)
        own = slice(start := _index_of(list(wanted), ids, 0), start + image.length)
        inputs.pop("attention_mask", None)
        passed = self._until_language_model(self._on_device(inputs))
        places = (inputs["input_ids"][0, own] == self._placeholder).nonzero()[:, 0] if self._placeholder else None
        if places is None or not len(places) or passed.get("inputs_embeds") is None:
            raise CannotPack("its images do not reach its language model as embeddings")
        embeddings = passed["inputs_embeds"][0, to_device(places + start, self.model.device)]
        deeper = [layer.to(embeddings.dtype) for layer in passed.get("deepstack_visual_embeds") or ()]
        positions = passed["position_ids"][-3:, 0, own].cpu() - start if self._has_axes else None
        return Encoding(places, torch.stack([embeddings, *deeper]), positions)

    def _until_language_model(self, inputs: Inputs) -> Inputs:
        try:
            with self._text.register_forward_pre_hook(_stop, with_kwargs=True):
                self._body(**inputs, use_cache=False)
        except _Reached as reached:
            return reached.args[0]
        finally:
            self._forget_positions()
        raise CannotPack("it does not call its language model")

    def _forget_positions(self) -> None:
        """The Qwens would apply the last images' shift to the next text that continues a cache."""
        if hasattr(self._body, "rope_deltas"):
            self._body.rope_deltas = None

    def _on_device(self, inputs: Inputs) -> Inputs:
        return {k: to_device(v, self.model.device) if isinstance(v, Tensor) else v for k, v in inputs.items()}


_OTHER_PROCESSOR = (
    "The processor now gives an image other tokens than when the data were prepared. Restore its files and the version "
    "of transformers, or start again with another cache_dir and run_dir."
)


def _is_by_token(name: str, value: object, ids: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == ids.shape and not name.startswith(("pixel", "image"))


def _index_of(wanted: list[int], ids: list[int], start: int) -> int:
    places = (at for at in range(start, len(ids)) if ids[at] == wanted[0] and ids[at : at + len(wanted)] == wanted)
    if (found := next(places, None)) is None:
        raise UserError(_OTHER_PROCESSOR)
    return found


def _matching_places(row: list[int], images: list[tuple[int, Image]], theirs: list[int]) -> list[int]:
    """For each token of a row, its like among the processor's: the same image token, or text after the same image."""
    places, end = list[int](), 0
    for at, image in images:
        start = _index_of(list(map(int, row[at : at + image.length])), theirs, end)
        places += [end or start - 1] * (at - len(places)) + list(range(start, end := start + image.length))
    return (places + [end] * len(row))[: len(row)]
