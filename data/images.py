"""How an image appears in text and among tokens. Either way it is named by the hash of its file.

In text it is a mark, so that rows are compared, grouped and held out by their images. Among tokens it is a run of
`ImageToken`s. Every image has the same placeholder ids, but the tokens of two images are never equal, so neither the
prefix forest nor any cache can merge them.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

MARK = re.compile(r"<image:([0-9a-f]{32})>")
IMAGE_SUFFIXES = ("png", "jpg", "jpeg", "gif", "webp", "bmp", "tif", "tiff", "avif", "heic")
SLOT = "<image>"  # in a row's text, where the next of its images goes
UNEVEN = "the images and their places differ in number"
# On a completion's first message: the images that replace the prompt's, if the two sides of a pair differ in them.
OWN_IMAGES = "own_images"


def mark_of(digest: str) -> str:
    return f"<image:{digest}>"


def digests_in(value: object) -> list[str]:
    """The images in a text or in messages, in order."""
    if isinstance(value, list):
        return [digest for message in value for digest in MARK.findall(message["content"])]
    return MARK.findall(str(value))


def replace_marks(content: Any, texts: Iterable[str], pattern: re.Pattern[str] = MARK) -> Any:
    """A text or messages with these texts for its first marks, or for the first matches of another pattern."""
    remaining = iter(texts)
    if isinstance(content, str):
        return pattern.sub(lambda found: next(remaining, found[0]), content)
    return [message | {"content": replace_marks(message["content"], remaining, pattern)} for message in content]


def with_own_images(prompt: Any, completion: Any) -> tuple[Any, Any]:
    """The prompt as this completion's side of a pair has it, and the completion without `OWN_IMAGES`."""
    if isinstance(completion, str) or not completion or OWN_IMAGES not in completion[0]:
        return prompt, completion
    first = completion[0].copy()
    return replace_marks(prompt, map(mark_of, first.pop(OWN_IMAGES))), [first, *completion[1:]]


class Image(NamedTuple):
    """An image as one processor prepares it."""

    digest: str
    processor: str  # a hash of its settings
    length: int  # in tokens, with any markers of its rows and tiles


class ImageToken(int):
    """As a number it is the id that the model reads. It compares and hashes by its image and its offset in that."""

    image: Image
    offset: int

    def __new__(cls, token: int, image: Image, offset: int) -> Self:
        made = super().__new__(cls, token)
        made.image, made.offset = image, offset
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (int(self), self.image, self.offset)

    def __hash__(self) -> int:
        return hash((self.image, self.offset))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageToken) and self.offset == other.offset and self.image == other.image

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: int) -> bool:
        """Images sort after text."""
        return isinstance(other, ImageToken) and (self.image, self.offset) < (other.image, other.offset)

    def __gt__(self, other: int) -> bool:
        return not (self == other or self < other)


@lru_cache(256)
def tokens_of(image: Image, ids: tuple[int, ...]) -> tuple[ImageToken, ...]:
    return tuple(ImageToken(token, image, offset) for offset, token in enumerate(ids))


def has_images(ids: Iterable[int]) -> bool:
    return ImageToken in map(type, ids)


def images_in(ids: Sequence[int]) -> list[tuple[int, Image]]:
    """Each image with the index of its first token."""
    if not has_images(ids):
        return []
    return [(at, token.image) for at, token in enumerate(ids) if isinstance(token, ImageToken) and not token.offset]


def with_images(ids: list[int], images: Iterable[Sequence[Any]]) -> list[int]:
    """Restore stored ids from what `images_in` gave for them, which may have been through JSON."""
    ids = list(ids)
    for start, fields in images:
        image = Image(*fields)
        ids[start : start + image.length] = tokens_of(image, tuple(map(int, ids[start : start + image.length])))
    return ids


def cut_point(ids: Sequence[int], at: int) -> int:
    """`at`, or the start of the image that a cut there would split."""
    token = ids[at] if 0 <= at < len(ids) else None
    return at - token.offset if isinstance(token, ImageToken) else at
