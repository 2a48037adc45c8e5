"""A fast path is installed, compared with the plain computation, and undone if it differs or fails.

trainers/scoring/fast_paths.py lists the fast paths in order.
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from data.batching.forest import Forest, build_forest
from data.errors import first_line
from data.examples import Example, Response
from trainers.kernels.attention import SegmentAttention
from trainers.kernels.packing import Packing

log = logging.getLogger("preftune")

Results = Sequence[tuple[Tensor, Tensor]]  # pairs of a fast path's result and the plain computation's
Undo = Callable[[], object]
# The largest relative error that rounding explains. A wrong mask, scale or position causes a far larger one.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2e-2}
TRIAL_PAIR = Example([5, 6, 7, 8, 9], [Response([10, 11]), Response([12, 13])])
_PERIOD = 1_000_003  # a tensor's random numbers repeat after this many. It is prime, so that the rows still differ.


@dataclass(frozen=True)
class FastPath:
    """`applies` takes the setup of a model, and returns a bool or else the parts of the model that the path applies to.

    `install` and `compare` take each of those parts, or the setup itself.
    """

    name: str  # for the warning, with {} for a layer's name
    applies: Callable[[Any], bool | Iterable[Any]]
    install: Callable[[Any], Undo | None]
    compare: Callable[[Any], Results] | None = None  # None if the path cannot change a result
    in_fp32: bool = False  # whether the comparison runs in fp32, whatever the model's precision
    quiet: bool = False  # whether it is normal for a model to fail the comparison


@dataclass(frozen=True)
class ModelSetup:
    """A model, which may be empty, and how it will run."""

    model: PreTrainedModel
    device: torch.device
    precision: torch.dtype = torch.float32


@dataclass(frozen=True)
class LayerPatch:
    """A new `forward` for one layer. Of the patches with the same `kind`, only the first is compared."""

    layer: Any
    forward: Any
    name: str
    kind: object
    setup: ModelSetup


def install_fast_paths(paths: Iterable[FastPath], setup: Any) -> None:
    for path in paths:
        passed: dict[object, bool] = {}
        found = path.applies(setup)
        for part in [setup] * found if isinstance(found, bool) else found:
            kind, name = (part.kind, part.name) if isinstance(part, LayerPatch) else (object(), "")
            if path.compare and kind not in passed:
                passed[kind] = _try_out(path, part, name, torch.float32 if path.in_fp32 else setup.precision)
            elif passed.get(kind, True):
                path.install(part)


def _try_out(path: FastPath, part: Any, name: str, precision: torch.dtype) -> bool:
    """Install a fast path in one part, and undo that unless the comparison passes."""

    def install_and_compare() -> Results:
        undo = path.install(part)
        assert undo and path.compare
        rollback.callback(undo)
        return path.compare(part)

    with ExitStack() as rollback:
        if passed := proves(path.name.format(name), precision, install_and_compare, quiet=path.quiet):
            rollback.pop_all()
    return passed


def errors_of(results: Results) -> list[float]:
    return [((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in results]


def proves(name: str, precision: torch.dtype, compare: Callable[[], Results], *, quiet: bool = False) -> bool:
    """Whether a fast path's results match the plain ones. If they do not, warn that the path is not used."""
    try:
        if not (wrong := [error for error in errors_of(compare()) if not error <= TOLERANCE[precision]]):
            return True
        problem = f"it differs from the plain path by {wrong[0]:.2%}"
    except Exception as error:  # kernels and compilers raise errors of many types
        problem = f"{type(error).__name__}: {first_line(error)}"
    if not quiet:
        log.warning(f"{name} is not used: {problem}. The plain path is slower and gives the right numbers.")
    return False


def set_attribute(owner: object, name: str, value: object) -> Undo:
    """Set an attribute, and return a function that restores it."""
    own = vars(owner)
    undo = partial(setattr, owner, name, own[name]) if name in own else partial(delattr, owner, name)
    setattr(owner, name, value)
    return undo


def trial_forest(length: int) -> Forest:
    """Two roots, with branches at three depths. Some segments are about `length` long, and one is a single token."""
    prompt = [0] * length
    sequences = [prompt + [1] * (length // 2), [*prompt, 1, 2], prompt + [2] * 9, [0, 0] + [3] * length, [4] * 13]
    return build_forest(sequences)[0]


def trial_packing(forest: Forest, device: torch.device | str) -> Packing:
    return Packing(forest, torch.from_numpy(forest.positions).to(device), SegmentAttention(forest))


def random_tensors(device: torch.device, *shapes: Sequence[int]) -> list[Tensor]:
    generator, tensors = torch.Generator().manual_seed(0), []
    for shape in shapes:
        size = math.prod(shape)
        values = torch.randn(min(size, _PERIOD), generator=generator).to(device)
        tensors.append(values.repeat(math.ceil(size / _PERIOD))[:size].view(*shape))
    return tensors


@torch.enable_grad()
def with_gradients(fast: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: list[Tensor]) -> Results:
    def results(function: Callable[..., Tensor]) -> list[Tensor]:
        leaves = [value.clone().requires_grad_() for value in inputs]
        output = function(*leaves)
        (upstream,) = random_tensors(output.device, output.shape)
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output.dtype))]

    return list(zip(results(fast), results(plain), strict=True))
