"""The fast paths that are installed in a scorer, or that need one to run the model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from conf.schema import Config
from data.batching.batches import PackedBatch
from trainers.distributed.sharding import reshard
from trainers.kernels import rotary
from trainers.kernels.attention import AttentionSpec, SegmentAttention
from trainers.kernels.flex import MIN_HEAD_SIZE
from trainers.kernels.head import Kernels, fused_kernels, tile_width, with_fused_entropy
from trainers.kernels.mixers import passes_state
from trainers.kernels.packing import AttentionCall, Packing
from trainers.kernels.varlen import FlexAttention, VarlenAttention, has_flash, suits_kernel
from trainers.models.structure import blocks, feed_forward, language_model
from trainers.patches import fusing, state_passing
from trainers.patches.fast_path import (
    TRIAL_PAIR,
    ModelSetup,
    Results,
    Undo,
    random_tensors,
    set_attribute,
    trial_forest,
    with_gradients,
)
from trainers.patches.trimming import trim_feed_forward
from trainers.scoring.probe import choose_packing, probe_states
from trainers.scoring.scorer import Scorer


@dataclass(frozen=True)
class ScorerSetup:
    """A scorer whose model has its weights, and how it will run."""

    scorer: Scorer
    config: Config
    on_gpu: bool

    @property
    def precision(self) -> torch.dtype:
        return self.scorer.precision

    @property
    def narrow_on_gpu(self) -> bool:
        return self.on_gpu and self.precision != torch.float32


def install_layout(setup: ScorerSetup) -> None:
    choose_packing(setup.scorer, setup.config.train.layout, setup.config.data.max_length)


def _last_feed_forward(setup: ScorerSetup) -> Any:
    return feed_forward(blocks(setup.scorer.model)[-1], ("mlp", "feed_forward"))


def can_trim(setup: ScorerSetup) -> bool:
    return setup.scorer.packed and _last_feed_forward(setup) is not None


def install_trimming(setup: ScorerSetup) -> Undo:
    trim_feed_forward(_last_feed_forward(setup))
    return set_attribute(setup.scorer, "trims", True)


def compare_trimming(setup: ScorerSetup) -> Results:
    """The scored tokens' final states, which differ if a later layer reads the other tokens."""
    scorer, batch = setup.scorer, setup.scorer.batch_of([TRIAL_PAIR])
    trimmed, whole = (
        probe_states(scorer, batch, batch.needed, scorer.packing_of(batch, trim=on)) for on in (True, False)
    )
    return [(trimmed, whole)]


def fusable_layers(setup: ScorerSetup) -> Iterable[fusing.FusedPatch]:
    scorer = setup.scorer
    calls = _trial_pass(scorer)[0] if setup.narrow_on_gpu else {}
    return fusing.find_layers(ModelSetup(scorer.model, scorer.model.device, scorer.precision), calls, scorer.packed)


def rotary_calls(setup: ScorerSetup) -> set[rotary.RotationCall]:
    """This takes another pass, as the fused norms may have changed the types of the rotary embedding's inputs."""
    packing = _trial_pass(setup.scorer)[1] if setup.narrow_on_gpu else None
    return packing.rotation_calls - rotary.FUSED if packing else set()


def can_fuse_mixers(setup: ScorerSetup) -> bool:
    scorer = setup.scorer
    is_fast = setup.on_gpu and scorer.packed and has_flash(scorer.model.device, setup.precision)
    return is_fast and any(map(passes_state, scorer.body.modules()))


def install_mixers(setup: ScorerSetup) -> Undo:
    packing = _trial_pass(setup.scorer)[1]
    assert packing
    return set_attribute(setup.scorer, "fused_mixers", packing.batched_calls)


def compare_mixers(setup: ScorerSetup) -> Results:
    return [pair for call in setup.scorer.fused_mixers for pair in state_passing.compare_fused(call)]


@torch.no_grad()
def _trial_pass(scorer: Scorer) -> tuple[fusing.LayerCalls, Packing | None]:
    """Record the arguments of each layer whose positional inputs are hidden states. The packing has the rest."""
    batch, calls = scorer.batch_of([TRIAL_PAIR]), fusing.LayerCalls()
    packing = scorer.packing_of(batch) if isinstance(batch, PackedBatch) else None

    def note(layer: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
        if inputs and all(isinstance(part, Tensor) and part.is_floating_point() for part in inputs):
            calls[layer] = inputs, options

    with ExitStack() as hooks:
        for layer in language_model(scorer.model).modules():
            hooks.enter_context(layer.register_forward_hook(note, with_kwargs=True))
        scorer(batch, packing)
    reshard(scorer)
    return calls, packing


def can_use_varlen(setup: ScorerSetup) -> bool:
    return setup.on_gpu and setup.scorer.packed


def install_varlen(setup: ScorerSetup) -> Undo:
    return set_attribute(setup.scorer, "attention", VarlenAttention)


def compare_varlen(setup: ScorerSetup) -> Results:
    return _compare_attention(setup, lambda call: suits_kernel(call.spec, call.sizes[1][1], call.sizes[2][1]))


def can_use_flex(setup: ScorerSetup) -> bool:
    scorer = setup.scorer
    others = [call for call in scorer.attention_calls if not call.spec.is_plain]
    is_fast = scorer.attention is VarlenAttention and has_flash(scorer.model.device, setup.precision)
    return is_fast and bool(others) and all(size >= MIN_HEAD_SIZE for call in others for _, size in call.sizes)


def install_flex(setup: ScorerSetup) -> Undo:
    return set_attribute(setup.scorer, "attention", FlexAttention)


def compare_flex(setup: ScorerSetup) -> Results:
    return _compare_attention(setup, lambda call: not call.spec.is_plain)


def _compare_attention(setup: ScorerSetup, is_replaced: Callable[[AttentionCall], bool]) -> Results:
    scorer, device = setup.scorer, setup.scorer.model.device
    forest, results = trial_forest(150), list[tuple[Tensor, Tensor]]()  # some segments span several kernel blocks

    def attend(kind: Any, spec: AttentionSpec, dtype: torch.dtype, *inputs: Tensor) -> Tensor:
        return kind(forest)(*(part.to(dtype) for part in inputs[:3]), replace(spec, sinks=next(iter(inputs[3:]), None)))

    for spec, sizes in dict.fromkeys((call.spec, call.sizes) for call in filter(is_replaced, scorer.attention_calls)):
        spec = replace(spec, window=spec.window and 3, chunk=spec.chunk and 40)  # so that their edges matter
        inputs = random_tensors(device, *((1, heads, forest.size, size) for heads, size in sizes), sizes[0][:1])
        inputs[0] *= min(1, sizes[0][1] ** -0.5 / spec.scale)
        fast = partial(attend, scorer.attention, spec, setup.precision)
        plain = partial(attend, SegmentAttention, spec, torch.float32)
        results += with_gradients(fast, plain, inputs[: 3 + (spec.sinks is not None)])
    return results


def trains_through_library(setup: ScorerSetup) -> bool:
    trains = setup.on_gpu and setup.config.task == "train" and find_spec("fla")
    return bool(trains and state_passing.whole_row_delta_nets(setup.scorer.model, setup.scorer.packed))


def install_library(setup: ScorerSetup) -> Undo:
    """transformers has installed it."""
    mixer = state_passing.whole_row_delta_nets(setup.scorer.model, setup.scorer.packed)[0]
    return partial(state_passing.use_plain_delta_rule, mixer)


def compare_library(setup: ScorerSetup) -> Results:
    mixer = state_passing.whole_row_delta_nets(setup.scorer.model, setup.scorer.packed)[0]
    return state_passing.compare_library(mixer, setup.scorer.model.device, setup.precision)


def _trial_tiles(scorer: Scorer) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each width of the head's tiles: a tile, its targets and their upstream gradient.

    The compiler tunes its kernels for the first shape that it sees, so on a GPU the tiles have a realistic size.
    """
    device, vocabulary = scorer.model.device, len(scorer.model.get_output_embeddings().weight)
    rows = 5 if device.type == "cpu" else 2000
    usual = min(tile_width(rows, device.type), vocabulary)
    for width in {usual, vocabulary % usual or usual}:
        raw, upstream = random_tensors(device, (rows, width), (rows,))
        yield 4 * raw, torch.arange(rows, device=device, dtype=torch.int32) - 1, upstream


def can_fuse_head(setup: ScorerSetup) -> bool:
    return setup.on_gpu and setup.scorer.logits is not None


def install_head(setup: ScorerSetup) -> Undo:
    return set_attribute(setup.scorer, "kernels", fused_kernels())


@torch.no_grad()
def compare_head(setup: ScorerSetup) -> Results:
    scorer, transform = setup.scorer, setup.scorer.logits

    def results(kernels: Kernels) -> Iterator[Tensor]:
        for raw, columns, upstream in _trial_tiles(scorer):
            yield (normalizer := kernels.logsumexp(raw, transform)).exp()
            yield kernels.to_raw(raw, transform, columns, normalizer, upstream, setup.precision)

    return list(zip(results(scorer.kernels), results(Kernels()), strict=True))


def can_fuse_entropy(setup: ScorerSetup) -> bool:
    return can_fuse_head(setup) and setup.config.task == "train" and setup.config.mode.samples_each_step


def install_entropy(setup: ScorerSetup) -> Undo:
    return set_attribute(setup.scorer, "kernels", with_fused_entropy(setup.scorer.kernels))


@torch.no_grad()
def compare_entropy(setup: ScorerSetup) -> Results:
    scorer, config, dtype = setup.scorer, setup.config, setup.precision
    assert scorer.logits
    transform = scorer.logits.at(config.sampling.temperature)

    def results(kernels: Kernels) -> Iterator[Tensor]:
        for raw, columns, upstream in _trial_tiles(scorer):
            other = (
                transform.of(raw + raw.flip(1) / 4) if config.mode.kl == "exact" or config.mode.has_teacher else None
            )
            normalizer, entropy, other_normalizer, kl = kernels.entropy_and_kl(raw, transform, other)
            yield from (normalizer, entropy)
            if other is None:
                yield kernels.to_raw(raw, transform, columns, normalizer, upstream, dtype)
            else:
                known = torch.stack([normalizer, normalizer - other_normalizer + kl, upstream, upstream.flip(0)], 1)
                yield from (kl, kernels.to_raw_with_kl(raw, transform, columns, other, known, dtype))

    return list(zip(results(scorer.kernels), results(Kernels()), strict=True))
