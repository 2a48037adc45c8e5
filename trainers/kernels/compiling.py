"""Compiles the small functions that run between matrix products on a GPU, each once for any number of tokens.

They go to Inductor directly. `torch.compile` would check every call, which takes the host longer than the kernel runs.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

Step = Callable[..., Any]  # returns a tensor, None, or a flat sequence of those


class Shaped(NamedTuple):
    """A contiguous tensor in a signature."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def without_autocast(like: Tensor) -> torch.autocast:
    """All of autocast's state is fixed, because `torch.compile` would compile again after a change in any of it."""
    return torch.autocast(like.device.type, torch.float16, enabled=False, cache_enabled=True)


@cache
def compiled(step: Step) -> Step:
    """Compile a function, outside autograd. Only the first dimension of each tensor may vary without recompiling."""

    @wraps(step)
    def call(*arguments: Any) -> Any:
        if arguments[0].shape[0] == 1:  # the compiler would fix that size
            with torch.no_grad(), without_autocast(arguments[0]):
                return step(*arguments)
        return _variant(step, signature_of(arguments))(*arguments)

    return call


def signature_of(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([Shaped(a.shape, a.dtype, a.device) if isinstance(a, Tensor) else a for a in arguments])


def differentiable(step: Step) -> Step:
    """`compiled` within autograd, for a step that returns a tuple. It saves its inputs, and recomputes the rest."""
    return partial(_Recomputed.apply, step)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, *arguments: Any) -> tuple[Tensor, ...]:
        ctx.step, ctx.others = step, [None if isinstance(part, Tensor) else part for part in arguments]
        ctx.save_for_backward(*(part if isinstance(part, Tensor) else None for part in arguments))
        return tuple(part.detach() for part in compiled(step)(*arguments))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        arguments = [other if part is None else part for part, other in zip(saved, ctx.others, strict=True)]
        varied = tuple(at for at, part in enumerate(saved) if part is not None and part.is_floating_point())
        gradients = compiled(_backward_of(ctx.step, varied, len(arguments)))(*arguments, *upstream)
        return None, *map(dict(zip(varied, gradients, strict=True)).get, range(len(arguments)))


@cache
def _backward_of(step: Step, varied: tuple[int, ...], count: int) -> Step:
    def backward(*parts: Any) -> Any:
        def forward(*tensors: Tensor) -> Any:
            return step(*(dict(enumerate(parts[:count])) | dict(zip(varied, tensors, strict=True))).values())

        return torch.func.vjp(forward, *(parts[at] for at in varied))[1](parts[count:])

    return backward


class Kernel:
    """A function as compiled for one signature, and for other first dimensions as far as the compiler's guards hold."""

    def __init__(self, step: Step, signature: Sequence[Any]) -> None:
        self._places = [at for at, part in enumerate(signature) if isinstance(part, Shaped)]
        self._shapes = ShapeEnv(duck_shape=False)
        with FakeTensorMode(shape_env=self._shapes):
            self._fakes = [self._fake(signature[at], f"rows{at}") for at in self._places]

        def flat(rows: int, *tensors: Tensor) -> tuple[Tensor | None, ...]:
            given = dict(enumerate(signature)) | dict(zip(self._places, tensors, strict=True))
            result = step(*given.values())
            self._is_single = not isinstance(result, Sequence)
            return (result,) if self._is_single else tuple(result)

        with torch.no_grad(), without_autocast(self._fakes[0]):
            inputs = [self._fakes[0].shape[0], *self._fakes]  # Inductor's cache keeps only the guards on such an int
            self._run = _compile(make_fx(flat, tracing_mode="symbolic")(*inputs), inputs)

    def _fake(self, like: Shaped, name: str) -> Any:
        symbol = self._shapes.create_symbol(like.shape[0], ConstantSource(name), DimDynamic.DYNAMIC)
        rows = self._shapes.create_symintnode(symbol, hint=like.shape[0])
        return torch.empty(rows, *like.shape[1:], dtype=like.dtype, device=like.device)

    def suits(self, signature: Sequence[Any]) -> bool:
        tensors = [torch.empty(signature[at].shape, dtype=signature[at].dtype, device="meta") for at in self._places]
        return self._shapes.evaluate_guards_for_args(self._fakes, tensors)

    def __call__(self, *arguments: Any) -> Any:
        outputs = self._run(arguments[0].shape[0], *[arguments[at].contiguous() for at in self._places])
        return outputs[0] if self._is_single else outputs


def _compile(graph: torch.fx.GraphModule, inputs: list[Any]) -> Step:
    from torch import _inductor
    from torch._functorch import config

    with config.patch(enable_autograd_cache=False):  # it cannot hash such inputs. Inductor's own cache still serves.
        return _inductor.compile(graph, inputs)


_kernels: dict[tuple[Any, ...], list[Kernel]] = defaultdict(list)


@lru_cache(4096)
def _variant(step: Step, signature: tuple[Any, ...]) -> Step:
    known = _kernels[step, *(p._replace(shape=p.shape[1:]) if isinstance(p, Shaped) else p for p in signature)]
    if not (kernel := next((kernel for kernel in known if kernel.suits(signature)), None)):
        known.append(kernel := Kernel(step, signature))
    return kernel
