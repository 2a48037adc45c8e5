"""State passing: a short convolution and a gated delta rule on a forest, with each token computed once.

These functions replace the ones that transformers' layers call. On a GPU the convolution only rearranges the tokens and
calls the original, which is the kernel of causal-conv1d if that is installed.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from data.batching.batches import to_device
from data.batching.forest import Forest
from trainers.kernels import batched_delta
from trainers.kernels.delta import chunks_of, delta_rule
from trainers.kernels.mixers import Mixer, owns_convolution
from trainers.kernels.packing import CannotPack, Packing, packed_as, when_packed
from trainers.models.structure import language_model
from trainers.patches.fast_path import (
    LayerPatch,
    ModelSetup,
    Results,
    Undo,
    random_tensors,
    set_attribute,
    trial_forest,
    trial_packing,
    with_gradients,
)


def _with_zero_row(tokens: Tensor) -> Tensor:
    return torch.cat([tokens, tokens.new_zeros(1, *tokens.shape[1:])])


@dataclass(frozen=True)
class _Contexts:
    """One row in which each segment is preceded by the ancestors within the convolution's reach."""

    places: Tensor  # [cells] the index `forest.size` selects a row of zeros
    own: Tensor  # [tokens] each token's cell in its own segment

    @classmethod
    def of(cls, forest: Forest, device: torch.device, reach: int) -> "_Contexts":
        zeros = np.full(reach, forest.size)
        places = [np.concatenate([zeros, segment.path])[segment.depth :] for segment in forest.segments]
        shifts = np.repeat(reach * np.arange(1, len(places) + 1), [segment.length for segment in forest.segments])
        arrays = (np.concatenate(places), np.arange(forest.size) + shifts)
        return cls(*(to_device(torch.from_numpy(array), device) for array in arrays))


def packed_convolution(
    packing: Packing,
    original: Callable[..., Tensor],
    hidden: Tensor,  # [1, channels, tokens]
    weight: Tensor,  # [channels, taps]
    bias: Tensor | None = None,
    activation: str | None = None,
    **others: Any,
) -> Tensor:
    dilation, tokens = others.get("dilation", 1), hidden.squeeze(0).T
    if hidden.is_cpu and dilation == 1:
        output = _Convolution.apply(tokens, weight.float(), packing.plan(_SegmentStarts.of, weight.shape[1] - 1))
        output = output if bias is None else output + bias
        return (output if activation is None else ACT2FN[activation](output)).to(hidden.dtype).T[None]
    contexts = packing.plan(_Contexts.of, (weight.shape[1] - 1) * dilation)
    row = _with_zero_row(tokens).index_select(0, contexts.places).T[None]
    output = original(row, weight, bias, activation=activation, **others)
    return output.squeeze(0).T.index_select(0, contexts.own).T[None]


@dataclass(frozen=True)
class _SegmentStarts:
    """The first tokens of each segment. Their earlier inputs are ancestors, not the preceding tokens of the row."""

    places: Tensor  # [starts]
    inputs: Tensor  # [starts, taps] the places that each token reads, its own last
    present: Tensor  # [starts, taps, 1] 0 for an input that would precede the root

    @classmethod
    def of(cls, forest: Forest, device: torch.device, reach: int) -> "_SegmentStarts":
        windows = []
        for segment in forest.segments:
            path = np.concatenate([np.full(reach, -1), segment.path])
            windows += [path[at : at + reach + 1] for at in range(segment.depth, len(segment.path))[: max(reach, 1)]]
        inputs = torch.from_numpy(np.stack(windows))
        return cls(inputs[:, -1], inputs.clamp(min=0), (inputs >= 0)[..., None].float())


class _Convolution(torch.autograd.Function):
    """A causal depthwise convolution of [tokens, channels] on a CPU: shifted products, corrected at the starts."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, starts: _SegmentStarts) -> Tensor:
        taps = weight.T.contiguous()
        ctx.save_for_backward(tokens, taps)
        ctx.starts, tokens = starts, tokens.float()
        output = tokens * taps[-1]
        for back in range(1, len(taps)):
            output[back:].addcmul_(tokens[:-back], taps[-1 - back])
        output[starts.places] = (tokens[starts.inputs] * starts.present * taps).sum(1)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (tokens, taps), starts = ctx.saved_tensors, ctx.starts
        at_starts = upstream[starts.places, None] * starts.present
        upstream = upstream.index_fill(0, starts.places, 0)
        to_tokens = upstream * taps[-1]
        for back in range(1, len(taps)):
            to_tokens[:-back].addcmul_(upstream[back:], taps[-1 - back])
        to_tokens.index_add_(0, starts.inputs.flatten(), (at_starts * taps).flatten(0, 1))
        if not ctx.needs_input_grad[1]:
            return to_tokens, None, None
        tokens = tokens.float()
        to_taps = (at_starts * tokens[starts.inputs]).sum(0)
        for back in range(min(len(taps), len(tokens))):
            to_taps[-1 - back] += (upstream[back:] * tokens[: len(tokens) - back]).sum(0)
        return to_tokens, to_taps.T, None


def packed_delta_rule(
    packing: Packing,
    original: Callable[..., Any],
    query: Tensor,  # [1, tokens, heads, head size]
    key: Tensor,
    value: Tensor,
    g: Tensor,  # [1, tokens, value heads] the logarithm of the decay
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    if not use_qk_l2norm_in_kernel:
        raise CannotPack("its delta rule does not normalise its queries and keys")
    query, key, value, g, beta = (part.squeeze(0) for part in (query, key, value, g, beta))
    if value.is_cpu:
        return delta_rule(query, key, value, g, beta, chunks=packing.plan(chunks_of))[None], None
    return batched_delta.delta_rule(query, key, value, g, beta, packing.plan(batched_delta.Generations.of))[None], None


def find_mixers(setup: ModelSetup) -> Iterator[LayerPatch]:
    """The mixers that seem to mix tokens only through the two functions that `install` replaces."""
    for mixer in filter(owns_convolution, language_model(setup.model).modules()):
        weighted = (layer for layer in mixer.modules() if list(layer.parameters(recurse=False)))
        only_convolves = all(isinstance(layer, nn.Linear | nn.Conv1d) for layer in weighted)  # no decay parameter
        if hasattr(_source_module(mixer), "causal_conv1d_fn") and (_is_delta_net(mixer) or only_convolves):
            yield LayerPatch(mixer, Mixer(mixer, passes_state=True), type(mixer).__name__, type(mixer), setup)


def _source_module(mixer: nn.Module) -> Any:
    return sys.modules[type(mixer).__module__]


def _is_delta_net(mixer: nn.Module) -> bool:
    return "torch_chunk_gated_delta_rule" in inspect.unwrap(type(mixer).forward).__code__.co_names


def install(patch: LayerPatch) -> Undo:
    """The replaced functions need no undoing: on whole rows there is no packing, so they call the originals."""
    home = _source_module(patch.layer)
    home.causal_conv1d_fn = when_packed(packed_convolution, home.causal_conv1d_fn)
    if _is_delta_net(patch.layer):
        home.torch_chunk_gated_delta_rule = when_packed(packed_delta_rule, home.torch_chunk_gated_delta_rule)
    return set_attribute(patch.layer, "forward", patch.forward)


def compare(patch: LayerPatch) -> Results:
    """Compare with whole rows. The weights are random, as the state matters little in a newly initialised layer."""
    mixer, device = patch.layer, patch.setup.device
    forest, shapes = trial_forest(70), {name: weight.shape for name, weight in mixer.named_parameters()}
    width = language_model(patch.setup.model).config.hidden_size
    hidden, *values = random_tensors(device, (1, forest.size, width), *shapes.values())
    weights = {name: value * value.shape[-1] ** -0.5 for name, value in zip(shapes, values, strict=True)}

    def call(passes_state: bool, hidden: Tensor) -> Tensor:
        mixer.forward = Mixer(mixer, passes_state)
        with packed_as(trial_packing(forest, device)):
            return torch.func.functional_call(mixer, weights, hidden)

    with ExitStack() as afterwards:
        afterwards.callback(setattr, mixer, "forward", patch.forward)
        if _is_delta_net(mixer):  # flash-linear-attention would take a minute to compile kernels that go unused
            afterwards.callback(use_plain_delta_rule(mixer))
        return with_gradients(partial(call, True), partial(call, False), [hidden])


def use_plain_delta_rule(mixer: nn.Module) -> Undo:
    """Make whole rows use transformers' own delta rule, even if flash-linear-attention is installed."""
    home = _source_module(mixer)
    plain = inspect.unwrap(home.torch_chunk_gated_delta_rule)
    return set_attribute(home, "torch_chunk_gated_delta_rule", when_packed(packed_delta_rule, plain))


def whole_row_delta_nets(model: PreTrainedModel, packed: bool) -> list[nn.Module]:
    """The delta nets that do not pass states, and so train through flash-linear-attention if it is installed."""
    mixers = filter(_is_delta_net, filter(owns_convolution, language_model(model).modules()))
    return [mixer for mixer in mixers if not (packed and getattr(mixer.forward, "passes_state", False))]


def compare_library(mixer: Any, device: torch.device, precision: torch.dtype) -> Results:
    """The installed delta rule against transformers' own. With some versions of Triton, its backward pass raises."""

    def call(kernel: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, gates: Tensor) -> Tensor:
        inputs, (g, beta) = (part.to(precision) for part in (query, key, value)), gates.sigmoid()
        return kernel(*inputs, g=-g, beta=beta.to(precision), use_qk_l2norm_in_kernel=True)[0]

    rows, installed = (1, 150, mixer.num_v_heads), _source_module(mixer).torch_chunk_gated_delta_rule
    inputs = random_tensors(device, *[(*rows, mixer.head_k_dim)] * 2, (*rows, mixer.head_v_dim), (2, *rows))
    return with_gradients(partial(call, installed), partial(call, inspect.unwrap(installed)), inputs)
