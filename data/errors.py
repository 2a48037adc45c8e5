"""Errors in the user's input. An error either stops the run, or drops one row and is counted."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(ValueError):
    """A mistake that the user can fix. The message names the cause and the remedy."""


class Halted(UserError):
    """The run cannot continue. All ranks raise this together, so that the run can save a checkpoint first."""


class ServerLost(Halted):
    """A server that the run needs does not answer."""


class StopTraining(Exception):
    """A callback raises this to end training after the present step. The run then finishes as usual."""


class Drop(Exception):
    """This row cannot be used. The message is the reason under which it is counted."""


class Filtered(Drop):
    """This row is valid, but the layout or the mode leaves it out by design."""


class BadValue(UserError):
    """A malformed value. The caller that knows the file and the line adds them to the message."""


@contextmanager
def located(where: str) -> Iterator[None]:
    """Turn a BadValue from the block into a UserError that starts with the value's location."""
    try:
        yield
    except BadValue as error:
        raise UserError(f"{where}: {error}") from None


def excerpt(value: object, limit: int = 80) -> str:
    """A user's value, short and escaped, for a message."""
    text = repr(value[: limit + 1] if isinstance(value, str) else value)
    return text if len(text) <= limit else text[:limit] + "..."


def first_line(error: BaseException) -> str:
    """The first line of an error's message, shortened, or else its type's name."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
