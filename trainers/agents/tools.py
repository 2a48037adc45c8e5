"""Python functions as tools: their schemas, and their results as the model reads them."""

from collections.abc import Callable
from typing import Any

from transformers.utils import get_json_schema

from data import image_store
from data.errors import Drop, UserError, first_line
from data.images import mark_of
from data.layouts.images import is_image_part, text_part, with_image_parts
from data.layouts.tools import Tool
from data.pictures import Picture
from data.reading.images import content_of, is_inline, source_in
from data.tokens.images import image_format
from data.tokens.tokenizer import Tokenizer


def schema_of(function: Callable[..., Any], name: str) -> Tool:
    """`name` is for the error."""
    try:
        return get_json_schema(function)
    except Exception as error:  # it evaluates the user's annotations
        raise UserError(
            f"The tool {name} cannot be described to the model: {first_line(error).rstrip('.')}. A tool is a function "
            "with a type hint for each parameter, and a docstring that explains each in a section `Args:`."
        ) from None


def result_text(result: Any, tokenizer: Tokenizer) -> str:
    """A result as text, with a mark for each image. It may be an image, or a list of content parts or of images."""
    parts = result if isinstance(result, list | tuple) else [result]
    if any(isinstance(part, Picture) for part in parts):
        return "".join(image_mark(part, tokenizer) if isinstance(part, Picture) else str(part) for part in parts)
    if isinstance(result, list) and result and all(_is_text(part) or _is_image(part) for part in parts):
        return "".join(str(p.get("text", "")) if _is_text(p) else image_mark(source_in(p), tokenizer) for p in parts)
    return str(result)


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def _is_image(part: object) -> bool:
    """A result that only names an image, as a search's does, is text."""
    return is_image_part(part) and is_inline(source_in(part))


def with_image_marks(messages: Any, tokenizer: Tokenizer) -> Any:
    """Messages, with text for each part that is an image."""
    return with_image_parts(messages, lambda part: text_part(image_mark(source_in(part), tokenizer)))


def image_mark(source: Any, tokenizer: Tokenizer) -> str:
    """A model may have chosen a path or an address, so neither is followed."""
    if not (images := image_format(tokenizer)):
        raise ValueError("The model takes only text, so it cannot be shown an image.")
    if not is_inline(source):
        raise ValueError("An image must be given as a PIL image, as bytes or as a data URL.")
    try:
        images.expansion(digest := image_store.add_bytes(content_of(source), to_run=True))
    except Drop as reason:
        raise ValueError(f"The image cannot be shown: {reason}.") from None
    return mark_of(digest)


def error_text(message: object) -> str:
    return str({"error": str(message)})
