"""A model's own processor, as the source of an image's tokens and of the tensors that its vision tower reads."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from data import image_store, pictures
from data.errors import Drop, UserError, first_line
from data.images import MARK, UNEVEN, Image, replace_marks, tokens_of
from data.storage import digest_of

REFUSED = "an image that the processor refuses"
_MARKS = re.compile(f"({MARK.pattern})+")
Json = dict[str, Any]


class Expansion(NamedTuple):
    """What a processor writes for its placeholder. The text at either end is tokenized with its neighbours."""

    before: str
    ids: tuple[int, ...]
    after: str


@lru_cache(4096)
def _size(digest: str) -> tuple[int, int]:
    """It decodes the whole image, so that a damaged one is found before training."""
    file, content = image_store.find(digest)
    try:
        return pictures.decode(content).size
    except Drop as reason:
        is_own = file.is_relative_to(image_store.cache_folder())
        raise reason from ValueError(("" if is_own else f"{file.name}: ") + first_line(reason.__cause__ or reason))


@dataclass
class ImageFormat:
    """A multimodal model's tokenizer has one as `image_format`. Nothing is loaded until there is an image."""

    settings: Callable[[Json], dict[str, Json]]  # from the options, the content of each of the processor's files
    load: Callable[[Json], Any]  # from the options, the processor
    frame: tuple[str, str] = ("", "")  # the markers around an image that the template writes, and not the processor
    options: Json = field(default_factory=dict)
    _by_size: dict[tuple[int, int], Expansion] = field(default_factory=dict)

    @cached_property
    def processor(self) -> Any:
        return self.load(self.options)

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(json.dumps(self.settings(self.options), sort_keys=True))

    @cached_property
    def placeholder(self) -> str:
        """What the template writes for an image."""
        if not (token := getattr(self.processor, "image_token", None)):
            raise UserError(f"{type(self.processor).__name__} has no token for an image. Name another model.")
        return str(token)

    def inputs(self, images: Sequence[Sequence[pictures.Picture]], text: str = "") -> Json:
        """The processor's tensors for rows of images, with `text` around each image."""
        texts = [text + (self.placeholder + text) * len(row) for row in images]
        options = self.options | {"padding": len(texts) > 1, "add_special_tokens": False, "return_tensors": "pt"}
        return dict(self.processor(text=texts, images=list(map(list, images)), **options))

    def expansion(self, digest: str) -> Expansion:
        """Raises Drop for an image that cannot be used. An image's tokens depend only on its size."""
        if (size := _size(digest)) not in self._by_size:
            tokenizer, _ = self.processor.tokenizer, self.placeholder
            try:
                ids = self.inputs([[image_store.picture_of(digest)]])["input_ids"][0].tolist()
            except (ValueError, ZeroDivisionError, RuntimeError) as error:
                raise Drop(REFUSED) from error
            added = tokenizer.added_tokens_decoder
            marked = [at for at, token in enumerate(ids) if token in added and added[token].content.strip()]
            start, stop = marked[0], marked[-1] + 1
            edges = tokenizer.decode(ids[:start]), tokenizer.decode(ids[stop:])
            self._by_size[size] = Expansion(edges[0], tuple(ids[start:stop]), edges[1])
        return self._by_size[size]

    def in_place(self, prompt: str) -> str:
        """A prompt that the template has rendered already, with the marks that open it at its placeholders."""
        opening = _MARKS.match(prompt)
        if not opening or self.placeholder not in prompt:
            return prompt
        marks, rest = [found[0] for found in MARK.finditer(opening[0])], prompt[opening.end() :]
        if len(marks) != rest.count(self.placeholder):
            raise Drop(UNEVEN)
        return replace_marks(rest, marks, re.compile(re.escape(self.placeholder)))

    def check(self, text: str) -> None:
        """Raise Drop if a text's images cannot be used."""
        digests = MARK.findall(text)
        if digests and self.placeholder in text:
            raise Drop("the model's image token in the text")
        for digest in digests:
            self.expansion(digest)

    def tokenize(self, text: str, plainly: Callable[[str], list[int]]) -> list[int]:
        """The tokens of a text with marks. `plainly` tokenizes it with one placeholder for each image."""
        parts, (opening, closing), images = MARK.split(text), self.frame, []
        for at in range(1, len(parts), 2):
            before, ids, after = self.expansion(parts[at])
            images.append(tokens_of(Image(parts[at], self.fingerprint, len(ids)), ids))
            is_framed = parts[at - 1].endswith(opening) and parts[at + 1].startswith(closing)
            parts[at] = before + self.placeholder + after
            parts[at] = parts[at] if is_framed else opening + parts[at] + closing
        placeholder, remaining = self.processor.tokenizer.convert_tokens_to_ids(self.placeholder), iter(images)
        runs = (next(remaining, [token]) if token == placeholder else [token] for token in plainly("".join(parts)))
        return [token for run in runs for token in run]


def image_format(tokenizer: object) -> ImageFormat | None:
    return getattr(tokenizer, "image_format", None)
