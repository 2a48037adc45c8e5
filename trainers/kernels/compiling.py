"""Compiles the small functions that run between matrix products on a GPU, each once for any number of tokens."""

from collections.abc import Callable
from functools import cache, wraps
from types import FunctionType
from typing import Any

import torch
from torch import Tensor


def without_autocast(like: Tensor) -> torch.autocast:
    """All of autocast's state is fixed, because a change in any of it would cause a recompilation."""
    return torch.autocast(like.device.type, torch.float16, enabled=False, cache_enabled=True)


@cache
def _variant(step: Callable[..., Any], signature: tuple[Any, ...]) -> Callable[..., Any]:
    # PyTorch compiles one code object at most eight times, so each signature gets its own copy.
    return torch.compile(FunctionType(step.__code__.replace(), step.__globals__), dynamic=False)


@cache
def compiled(step: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function, outside autograd. Only the first dimension of each tensor may vary without recompiling."""

    @wraps(step)
    def call(*arguments: Any) -> Any:
        given, signature = list(arguments), list(arguments)
        for at, part in enumerate(arguments):
            if isinstance(part, Tensor):
                given[at], signature[at] = part.detach().contiguous(), (part.dtype, part.shape[1:])
                torch._dynamo.maybe_mark_dynamic(given[at], 0)
        with without_autocast(given[0]):  # a single row would cause a recompilation
            return (_variant(step, tuple(signature)) if given[0].shape[0] > 1 else step)(*given)

    return call
