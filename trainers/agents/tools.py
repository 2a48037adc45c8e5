"""Python functions as tools: their schemas, and their results as the model reads them."""

from collections.abc import Callable
from typing import Any

from transformers.utils import get_json_schema

from data.errors import UserError, first_line
from data.layouts.tools import Tool


def schema_of(function: Callable[..., Any], name: str) -> Tool:
    """`name` is for the error."""
    try:
        return get_json_schema(function)
    except Exception as error:  # it evaluates the user's annotations
        raise UserError(
            f"The tool {name} cannot be described to the model: {first_line(error).rstrip('.')}. A tool is a function "
            "with a type hint for each parameter, and a docstring that explains each in a section `Args:`."
        ) from None


def result_text(result: Any) -> str:
    """A result as text. A list of content parts gives their texts."""
    if isinstance(result, list) and result and all(isinstance(part, dict) and "type" in part for part in result):
        if all(part["type"] == "text" for part in result):
            return "".join(str(part.get("text", "")) for part in result)
        if any(part["type"] == "image" for part in result):
            raise TypeError("The tool returned an image, which the model cannot be shown.")
    return str(result)


def error_text(message: object) -> str:
    return str({"error": str(message)})
