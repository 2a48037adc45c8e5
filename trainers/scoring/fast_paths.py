"""Each fast path that depends on the model or the device is compared with the plain one before its first use.

One that differs or fails is left off, with a warning if it was meant for this model, and the run goes on with the
plain one.
"""

import logging
import math
import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from data.batching.batches import packed_batch
from data.batching.forest import Forest, grow_forest
from data.errors import first_line
from data.examples import Example, Response
from trainers.distributed.sharding import reshard
from trainers.kernels import rotary
from trainers.kernels.attention import SegmentAttention
from trainers.kernels.embeddings import look_up_in_place
from trainers.kernels.hand_off import offer_hand_off
from trainers.kernels.linear import speed_up_linear
from trainers.kernels.mixers import Mixer, owns_convolution
from trainers.kernels.packing import Packing, packed_as, replace_function
from trainers.models.structure import language_model, last_feed_forward
from trainers.patches import faster
from trainers.patches.trimming import finish_needed_only
from trainers.scoring.scorer import Scorer

log = logging.getLogger("preftune")

# Relative to a result's norm. A wrong mask, scale or position is off by far more.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
_MOST_DRAWN = 1_000_003  # random numbers for a tensor, after which they repeat. A prime, so that its rows differ.
TRIAL_PAIR = Example([5, 6, 7, 8, 9], [Response([10, 11]), Response([12, 13])])
Results = Sequence[tuple[Tensor, Tensor]]  # of the fast path and of the plain one


def proves(name: str, precision: torch.dtype, compare: Callable[[], Results]) -> bool:
    problem = _problem(precision, compare)
    if problem:
        log.warning(f"{name} is not used: {problem}. The plain path is slower and gives the right numbers.")
    return problem is None


def _problem(precision: torch.dtype, compare: Callable[[], Results]) -> str | None:
    try:
        errors = [((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in compare()]
    except Exception as error:  # a kernel or a compiler fails in its own ways
        return f"{type(error).__name__}: {first_line(error)}"
    wrong = [error for error in errors if not error <= _TOLERANCE[precision]]
    return f"it differs from the plain path by {wrong[0]:.2%}" if wrong else None


def trial_forest(length: int) -> Forest:
    """Two roots, with branches at three depths. Some segments are about `length` long, and one is a single token."""
    prompt = [0] * length
    sequences = [prompt + [1] * (length // 2), [*prompt, 1, 2], prompt + [2] * 9, [0, 0] + [3] * length, [4] * 13]
    return grow_forest(sequences)[0]


def random_tensors(device: torch.device, *shapes: Sequence[int]) -> list[Tensor]:
    generator, tensors = torch.Generator().manual_seed(0), []
    for shape in shapes:
        size = math.prod(shape)
        drawn = torch.randn(min(size, _MOST_DRAWN), generator=generator).to(device)
        tensors.append(drawn.repeat(math.ceil(size / _MOST_DRAWN))[:size].view(*shape))
    return tensors


@torch.enable_grad()
def with_gradients(fast: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: list[Tensor]) -> Results:
    def results(function: Callable[..., Tensor]) -> list[Tensor]:
        leaves = [value.clone().requires_grad_() for value in inputs]
        output = function(*leaves)
        (upstream,) = random_tensors(output.device, output.shape)
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output.dtype))]

    return list(zip(results(fast), results(plain), strict=True))


def speed_up_layers(model: PreTrainedModel, device: torch.device, precision: torch.dtype = torch.float32) -> None:
    """Give layers their faster forms, each kind proved once. It needs no weights, so the model may be empty."""
    look_up_in_place(model)
    if precision != torch.float32:
        faster.leave_casts_to_autocast(model)
    text_model, proved = language_model(model), dict[type, bool]()
    # GPT-2 looks for padding in a packed row, which has none, and the host would wait for the answer.
    text_model.warn_if_padding_and_no_attention_mask = lambda *inputs: None
    for layer in text_model.modules():
        if forward := faster.faster_forward(layer, device):
            if (kind := type(layer)) not in proved:
                compare = partial(_compare_layer, layer, forward, device)
                proved[kind] = proves(f"The faster {kind.__name__}", torch.float32, compare)
            if proved[kind]:
                faster.use_forward(layer, forward)
        elif device.type == "cpu":
            speed_up_linear(layer)
    for mixer in filter(owns_convolution, text_model.modules()):
        if (kind := type(mixer)) not in proved:
            compare = partial(_compare_hand_off, mixer, text_model.config.hidden_size, device, precision)
            proved[kind] = offer_hand_off(mixer) and proves(f"Hand-off in {kind.__name__}", precision, compare)
        mixer.forward = Mixer(mixer, hands_off=proved[kind])
    home = sys.modules[type(text_model).__module__]
    if not _problem(torch.float32, lambda: _compare_rotation(getattr(home, rotary.FUNCTION), device)):
        replace_function(home, rotary.FUNCTION, rotary.packed_rotation)


def _compare_layer(layer: nn.Module, forward: faster.Forward, device: torch.device) -> Results:
    twin = deepcopy(layer)
    faster.use_forward(twin, forward)
    shapes = {name: weight.shape for name, weight in layer.named_parameters()}
    count = 2 if forward is faster.gated_rms_norm else 1

    def call(module: nn.Module, *values: Tensor) -> Tensor:
        return torch.func.functional_call(module, dict(zip(shapes, values[count:], strict=True)), values[:count])

    width = next(iter(shapes.values()), [64])[-1]
    inputs = random_tensors(device, *[(1, 7, width)] * count, *shapes.values())
    return with_gradients(partial(call, twin), partial(call, layer), inputs)


def _compare_hand_off(mixer: nn.Module, width: int, device: torch.device, precision: torch.dtype) -> Results:
    """Hand-off beside whole rows, on random weights, with which a state counts for more than with new ones."""
    forest, shapes = trial_forest(70), {name: weight.shape for name, weight in mixer.named_parameters()}
    hidden, *values = random_tensors(device, (1, forest.size, width), *shapes.values())
    weights = {name: value * value.shape[-1] ** -0.5 for name, value in zip(shapes, values, strict=True)}

    def call(hands_off: bool, hidden: Tensor) -> Tensor:
        mixer.forward = Mixer(mixer, hands_off)
        packing = Packing(forest, torch.from_numpy(forest.positions).to(device), SegmentAttention(forest))
        with packed_as(packing), torch.autocast(device.type, torch.bfloat16, enabled=precision == torch.bfloat16):
            return torch.func.functional_call(mixer, weights, hidden)

    return with_gradients(partial(call, True), partial(call, False), [hidden])


def _compare_rotation(own: Callable[..., Any], device: torch.device) -> Results:
    inputs = random_tensors(device, (1, 4, 5, 8), (1, 2, 5, 8), (1, 5, 8), (1, 5, 8))
    return list(zip(rotary.rotate(*inputs), own(*inputs), strict=True))


def trim_last_block(scorer: Scorer) -> None:
    """Let a packed scorer's last feed-forward layer skip the places that are not scored, if nothing else reads them."""
    feed_forward = last_feed_forward(scorer.model)
    if feed_forward is not None:
        finish_needed_only(feed_forward)
        scorer.trims = True
        scorer.trims = not _problem(scorer.precision, partial(_compare_trimming, scorer))


@torch.no_grad()
def _compare_trimming(scorer: Scorer) -> Results:
    batch = packed_batch([TRIAL_PAIR]).to(scorer.model.device)
    states: list[Tensor] = []
    with scorer.body.register_forward_hook(lambda body, inputs, output: states.append(output.last_hidden_state[0])):
        for trim in (True, False):
            scorer(batch, scorer.packing_of(batch, trim=trim))
    reshard(scorer)
    return [(states[0][batch.needed], states[1][batch.needed])]
