"""State passing: a short convolution and a gated delta rule on a forest, with each token computed once.

These functions replace the ones that transformers' layers call.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainers.kernels import batched_delta, convolution
from trainers.kernels.compiling import Shaped, signature_of
from trainers.kernels.delta import chunks_of, delta_rule
from trainers.kernels.mixers import Mixer, owns_convolution, passes_state
from trainers.kernels.packing import CannotPack, MixerCall, Packing, packed_as, when_packed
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


def takes_cpu_form(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _batched(packing: Packing, function: Callable[..., Tensor], make_plan: Any, *arguments: Any) -> Tensor:
    packing.batched_calls.add(MixerCall(function, make_plan, signature_of(arguments)))
    return function(*arguments, packing.plan(make_plan), packing.fuses_mixers)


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
    if takes_cpu_form(hidden) and dilation == 1:
        starts = packing.plan(convolution.SegmentStarts.of, weight.shape[1] - 1)
        output = convolution.ShiftedProducts.apply(tokens, weight.float(), starts)
        return convolution.activated(output, bias, activation).to(hidden.dtype).T[None]
    arguments = (tokens, weight, bias, activation, dilation)
    return _batched(packing, convolution.convolve, convolution.Parents.of, *arguments).T[None]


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
    if (repeats := value.shape[2] // key.shape[2]) > 1:
        query, key = query.repeat_interleave(repeats, 2), key.repeat_interleave(repeats, 2)
    query, key, value, g, beta = inputs = [part.squeeze(0) for part in (query, key, value, g, beta)]
    if takes_cpu_form(value):
        return delta_rule(query, key, value, g, beta, chunks=packing.plan(chunks_of))[None], None
    return _batched(packing, batched_delta.delta_rule, batched_delta.ChunkPlan.of, *inputs)[None], None


def compare_fused(call: MixerCall) -> Results:
    """A call's fused form against its plain form in fp32."""
    shaped = {at: part for at, part in enumerate(call.signature) if isinstance(part, Shaped)}
    device, is_delta = shaped[0].device, call.function is batched_delta.delta_rule
    forest = trial_forest(70 if device.type == "cpu" else 800)  # the compiler tunes for the first shape that it sees
    shapes = [(forest.size, *p.shape[1:]) if is_delta or at == 0 else p.shape for at, p in shaped.items()]
    values, plan = random_tensors(device, *shapes), call.make_plan(forest, device)
    if is_delta:
        values[3:] = -values[3].sigmoid() / 16, values[4].sigmoid()  # a state then outlasts its chunk

    def results(fused: bool, *tensors: Tensor) -> Tensor:
        given = {at: part if fused else part.float() for at, part in zip(shaped, tensors, strict=True)}
        return call.function(*(dict(enumerate(call.signature)) | given).values(), plan, fused)

    inputs = [value.to(part.dtype) for value, part in zip(values, shaped.values(), strict=True)]
    return with_gradients(partial(results, True), partial(results, False), inputs)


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

    def call(passes: bool, hidden: Tensor) -> Tensor:
        mixer.forward = Mixer(mixer, passes)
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
    return [mixer for mixer in mixers if not (packed and passes_state(mixer))]


def compare_library(mixer: Any, device: torch.device, precision: torch.dtype) -> Results:
    """The installed delta rule against transformers' own. With some versions of Triton, its backward pass raises."""

    def call(kernel: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, gates: Tensor) -> Tensor:
        inputs, (g, beta) = (part.to(precision) for part in (query, key, value)), gates.sigmoid()
        return kernel(*inputs, g=-g, beta=beta.to(precision), use_qk_l2norm_in_kernel=True)[0]

    rows, installed = (1, 150, mixer.num_v_heads), _source_module(mixer).torch_chunk_gated_delta_rule
    inputs = random_tensors(device, *[(*rows, mixer.head_k_dim)] * 2, (*rows, mixer.head_v_dim), (2, *rows))
    return with_gradients(partial(call, installed), partial(call, inspect.unwrap(installed)), inputs)
