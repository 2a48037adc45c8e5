"""The fast paths of a GPU: fused layers, variable-length attention and the fused head, each with its proof."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from data.batching.batches import PackedBatch, make_batch
from trainers.distributed.sharding import reshard
from trainers.kernels import rotary
from trainers.kernels.attention import SegmentAttention
from trainers.kernels.head import Kernels, fused_kernels, with_fused_spread
from trainers.kernels.packing import Packing, packed_as
from trainers.kernels.varlen import VarlenAttention, suits_kernel
from trainers.models.structure import blocks, language_model, routers
from trainers.patches import fusing
from trainers.patches.faster import Forward
from trainers.scoring.fast_paths import TRIAL_PAIR, Results, proves, random_tensors, trial_forest, with_gradients
from trainers.scoring.scorer import Scorer


def use_gpu_kernels(scorer: Scorer) -> None:
    """Give a scorer the GPU's kernels. The variable-length one is for a packed scorer in bf16."""
    precision = scorer.precision
    if precision == torch.bfloat16:
        fuse_layers(scorer)
    suited = scorer.packed and precision == torch.bfloat16
    if suited and proves("Variable-length attention", precision, partial(_compare_attention, scorer)):
        scorer.attention = VarlenAttention
    if scorer.logits and proves("The fused head", precision, partial(_compare_head, scorer)):
        scorer.kernels = fused_kernels()


def use_spread_kernels(scorer: Scorer, temperature: float, *, with_kl: bool) -> None:
    """Also fuse what `mode=grpo` takes from the head: the entropy, and perhaps the exact KL."""
    fused = with_fused_spread(scorer.kernels)
    compare = partial(_compare_spread, scorer, fused, temperature, with_kl)
    if scorer.logits and proves("The fused entropy", scorer.precision, compare):
        scorer.kernels = fused


def _compare_attention(scorer: Scorer) -> Results:
    forest, results = trial_forest(150), list[tuple[Tensor, Tensor]]()  # some segments span several of its blocks
    for spec, sizes in dict.fromkeys((call.spec, call.sizes) for call in scorer.attention_calls):
        if suits_kernel(spec, sizes[1][1], sizes[2][1]):
            window, chunk = spec.window and 3, spec.chunk and 40  # so short that their edges matter
            spec = replace(spec, scale=min(spec.scale, sizes[0][1] ** -0.5), window=window, chunk=chunk)
            inputs = random_tensors(scorer.model.device, *((1, heads, forest.size, size) for heads, size in sizes))
            fast, plain = (partial(kind(forest), spec=spec) for kind in (VarlenAttention, SegmentAttention))
            results += with_gradients(fast, plain, inputs)
    return results


def _trial_tile(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """A head's output, its targets and their upstream gradient.

    The compiler chooses its kernels for the first shape that it sees, so on a GPU this one is lifelike.
    """
    rows, width = (5, 64) if device.type == "cpu" else (1000, 32768)
    raw, upstream = random_tensors(device, (rows, width), (rows,))
    return 4 * raw, torch.arange(rows, device=device, dtype=torch.int32) - 1, upstream


def _compare_head(scorer: Scorer) -> Results:
    (raw, columns, upstream), transform = _trial_tile(scorer.model.device), scorer.logits

    @torch.no_grad()
    def results(kernels: Kernels) -> list[Tensor]:
        normalizer = kernels.log_total(raw, transform)
        return [normalizer.exp(), kernels.to_raw(raw, transform, columns, normalizer, upstream, scorer.precision)]

    return list(zip(results(fused_kernels()), results(Kernels()), strict=True))


@torch.no_grad()
def _compare_spread(scorer: Scorer, fused: Kernels, temperature: float, with_kl: bool) -> Results:
    assert scorer.logits
    (raw, columns, upstream), transform = _trial_tile(scorer.model.device), scorer.logits.at(temperature)
    other = transform.of(raw + raw.flip(1) / 4) if with_kl else None

    def results(kernels: Kernels) -> list[Tensor]:
        normalizer, entropy, other_normalizer, kl = kernels.spread(raw, transform, other)
        if other is None:
            return [
                normalizer,
                entropy,
                kernels.to_raw(raw, transform, columns, normalizer, upstream, scorer.precision),
            ]
        known = torch.stack([normalizer, normalizer - other_normalizer + kl, upstream, upstream.flip(0)])
        return [
            normalizer,
            entropy,
            kl,
            kernels.to_raw_with_kl(raw, transform, columns, other, known, scorer.precision),
        ]

    return list(zip(results(fused), results(Kernels()), strict=True))


def fuse_layers(scorer: Scorer) -> None:
    """Give a bf16 scorer's layers their fused forms. Each kind is compiled and proved for what a pass gives it."""
    model, device = scorer.model, scorer.model.device
    # A mixture's experts may not be under autocast.
    narrowing = set() if routers(model) else {layer for block in blocks(model) for layer in block.modules()}
    calls, proved, in_use = _trial_pass(scorer)[0], dict[Any, bool](), dict[nn.Module, Forward]()
    for layer, (inputs, options) in calls.items():  # a layer comes after its parts
        forward = fusing.fused_forward(layer, narrows=layer in narrowing)
        norms = [in_use.get(part) for name, part in layer.named_children() if name.endswith("norm")]
        if not forward or (
            forward is fusing.fused_block and not (scorer.packed and norms == 2 * [fusing.narrowing_norm])
        ):
            continue
        is_compiled = forward not in (fusing.fused_linear, fusing.fused_adapter)
        weights = tuple((w.dtype, w.requires_grad, is_compiled and w.shape) for w in layer.parameters())
        kind = (forward, fusing.own_class(layer), weights, *(part.dtype for part in inputs))
        if kind not in proved:
            name = "LoRA layer" if forward is fusing.fused_adapter else fusing.own_class(layer).__name__
            compare = partial(_compare_fused, layer, forward, inputs, options, device)
            proved[kind] = proves(f"The fused {name}", torch.bfloat16, compare)
        if proved[kind]:
            fusing.use_fused(layer, in_use.setdefault(layer, forward))
    for call in _trial_pass(scorer)[1] - rotary.FUSED:  # the fused norms may have changed its types
        if proves("The fused rotary embedding", torch.bfloat16, partial(_compare_fused_rotation, call)):
            rotary.FUSED.add(call)


@torch.no_grad()
def _trial_pass(scorer: Scorer) -> tuple[dict[nn.Module, Any], set[rotary.RotationCall]]:
    """The arguments of each layer that takes only states by position, and the calls of the rotary embedding."""
    batch, calls = make_batch([TRIAL_PAIR], scorer.packed).to(scorer.model.device), dict[nn.Module, Any]()
    packing = scorer.packing_of(batch) if isinstance(batch, PackedBatch) else None

    def note(layer: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
        if inputs and all(isinstance(part, Tensor) and part.is_floating_point() for part in inputs):
            calls[layer] = inputs, options

    with ExitStack() as hooks:
        for layer in language_model(scorer.model).modules():
            hooks.enter_context(layer.register_forward_hook(note, with_kwargs=True))
        scorer(batch, packing)
    reshard(scorer)
    return calls, packing.rotation_calls if packing else set()


def _lifelike_rows(device: torch.device, width: int) -> int:
    """The compiler chooses its kernels for the first shape that it sees."""
    return 7 if device.type == "cpu" else (1 << 23) // width + 1


def _twin(layer: nn.Module, device: torch.device, **parts: nn.Module) -> nn.Module:
    """The layer's own code with whole, random weights, and with `parts` in place of some children."""
    twin = object.__new__(fusing.own_class(layer))
    vars(twin).update({name: value for name, value in vars(layer).items() if name != "forward"})
    nn.Module.__init__(twin)  # which drops its weights, children and hooks
    for name, weight in layer._parameters.items():
        twin._parameters[name] = weight if weight is None else _random_weight(weight, device)
    for name, child in layer.named_children():
        is_quantized = name == "base_layer" and type(child) not in (nn.Linear, Conv1D)
        twin._modules[name] = parts[name] if name in parts else child if is_quantized else _twin(child, device)
    twin.training = False
    return twin


def _random_weight(like: Tensor, device: torch.device) -> nn.Parameter:
    (values,) = random_tensors(device, like.shape)
    return nn.Parameter((values * like.shape[1:].numel() ** -0.5).to(like.dtype), like.requires_grad)


class _StandIn(nn.Module):
    """A cheap part of a block, whose output tells the input that it had and how many options."""

    def __init__(self, shift: int, is_attention: bool) -> None:
        super().__init__()
        self.shift, self.is_attention = shift, is_attention

    def forward(self, hidden_states: Tensor, **options: Any) -> Any:
        given = sum(value is not None and value is not False for value in options.values())
        output = hidden_states.to(torch.bfloat16).roll(self.shift + given, -1)
        return (output, None) if self.is_attention else output


def _compare_fused(
    layer: Any, forward: Forward, given: Sequence[Tensor], options: dict[str, Any], device: torch.device
) -> Results:
    """A layer's output and gradients after two backward passes, of which the second may add in place."""
    width = given[0].shape[-1]
    parts, rows = dict[str, nn.Module](), _lifelike_rows(device, width)
    if forward is fusing.fused_block:
        parts = {"self_attn": _StandIn(1, True), "mlp": _StandIn(-1, False)}
    elif forward is fusing.fused_feed_forward:  # only its inner width matters
        width, inner = 64, layer.down_proj.in_features
        sizes = {"gate_proj": (width, inner), "up_proj": (width, inner), "down_proj": (inner, width)}
        parts = {name: _twin(nn.Linear(*size, bias=False, device="meta"), device) for name, size in sizes.items()}
        rows = _lifelike_rows(device, inner)
    elif forward in (fusing.fused_linear, fusing.fused_adapter):
        rows = 100
    twin, forest = _twin(layer, device, **parts), trial_forest(4)
    values = random_tensors(device, (len(given), 1, rows, width))[0]

    @torch.enable_grad()
    def results() -> list[Any]:
        leaves = [value.to(like.dtype, copy=True).requires_grad_() for value, like in zip(values, given, strict=True)]
        for _ in range(2):
            with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
                output = twin(*leaves, **options)
            output.backward(
                random_tensors(device, output.shape)[0].flip(1).to(output.dtype)
            )  # flipped, to be unlike the input
        found = [output.detach(), *(part.grad for part in (*leaves, *twin.parameters()) if part.requires_grad)]
        twin.zero_grad()
        return found

    with packed_as(Packing(forest, torch.from_numpy(forest.positions), SegmentAttention(forest))):
        plain = results()
        fusing.use_fused(twin, forward)
        for part in twin.children() if forward in (fusing.fused_block, fusing.fused_feed_forward) else ():
            if fused := fusing.fused_forward(part, narrows=True):
                fusing.use_fused(part, fused)
        return list(zip(results(), plain, strict=True))


def _compare_fused_rotation(call: rotary.RotationCall) -> Results:
    tokens, (size, turning) = _lifelike_rows(call.device, sum(call.heads) * call.sizes[0]), call.sizes
    values = random_tensors(
        call.device, *((1, tokens, heads, size) for heads in call.heads), *[(1, tokens, turning)] * 2
    )
    query, key, cos, sin = (value.to(dtype) for value, dtype in zip(values, call.dtypes, strict=True))

    def joined(rotate: Callable[..., Any], query: Tensor, key: Tensor) -> Tensor:
        return torch.cat(rotate(query.transpose(1, 2), key.transpose(1, 2), cos, sin), 1)

    return with_gradients(partial(joined, rotary.fused_rotate), partial(joined, call.original), [query, key])
