"""Checks of a model as it loads: the tiled head, the packed layout, causality, its routers and the error of 16 bits."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from data.batching.batches import Batch
from data.errors import UserError, first_line
from data.examples import Example, Response
from data.tokens.tokenizer import Tokenizer
from trainers.distributed.sharding import is_sharded, reshard
from trainers.kernels.head import LogitTransform
from trainers.kernels.packing import CannotPack, Packing
from trainers.models.structure import is_reward_model, language_model, routers
from trainers.patches.fast_path import TOLERANCE, Results, errors_of, proves
from trainers.patches.upcasting import upcast_layers
from trainers.runtime.memory import is_out_of_memory
from trainers.scoring.scorer import Scorer

log = logging.getLogger("preftune")

_SCALE_KEYS = (
    "logit_scale",
    "logits_scaling",
    "lm_head_multiplier",
    "output_multiplier",
    "logits_mup_width_multiplier",
)
_SOFTCAP_KEYS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_GAIN = 30.0
_PER_TOKEN = {"moe", "mlp"}
_RECURRENT = {"linear_attention", "mamba", "conv"}
# An unknown layer type, such as sparse attention, may differ from these only on sequences longer than a probe.
_WITH_ATTENTION = {"full_attention", "attention", "chunked_attention", "sliding_attention", "hybrid", "hybrid_sliding"}
MAX_ROUNDING_ERROR = 0.06  # in bf16 GPT-2 and SmolLM2 have up to 0.04, and pythia-70m 0.09 to 0.31
_TEXT = (
    "Can you tell me how to make a cup of tea? Boil some water, pour it over the leaves, and wait for a few minutes."
)


def choose_packing(scorer: Scorer, wanted: str, max_length: int) -> None:
    """Apply `train.layout`. If packing fails its checks, `auto` falls back to padded, and `packed` raises."""
    problem = None
    scorer.set_packed(False)
    scorer.logits = None
    try:
        with _probing(scorer):
            expected = scorer(batch := probe_batch(scorer))
            _prove_head(scorer, batch)
            if wanted != "padded":
                return _prove_packed(scorer, expected, max_length)
    except CannotPack as reason:
        problem = f"{type(scorer.model).__name__} cannot use the packed layout: {reason}."
    scorer.set_packed(False)
    _prove_causal(scorer)
    if wanted == "packed":
        raise UserError(f"{problem} Set train.layout=auto or padded.")
    if wanted == "auto":
        log.warning(f"{problem} It uses the padded layout, which is slower and gives the right numbers.")


@torch.no_grad()
def _prove_causal(scorer: Scorer) -> None:
    """Reject a model that can see the token that it predicts, because it would learn nothing."""
    if is_reward_model(scorer.model):
        return
    first_only = [True] + [False] * 5
    example = Example([5, 6], [Response([7, *range(start, start + 5)], first_only) for start in (8, 13)])
    one, other = scorer(scorer.batch_of([example], whole=True)).tolist()
    reshard(scorer)
    if abs(one - other) > TOLERANCE[scorer.precision] * (1 + abs(one)):
        raise UserError(
            f"{type(scorer.model).__name__} is not causal here: its predictions depend on later tokens. "
            "Name a causal language model."
        )


@torch.no_grad()
def require_balance(scorer: Scorer, path: str) -> None:
    """Reject `mode.router_weight` for a model whose load-balancing loss cannot be computed."""
    remedy = "Leave mode.router_weight out."
    if not routers(scorer.model):
        raise UserError(f"{path} has no router that preftune knows. {remedy}")
    try:
        scorer(probe_batch(scorer), with_balance=True)
    except (AttributeError, LookupError, RuntimeError) as error:
        raise UserError(f"The routers of {path} are of a kind that preftune cannot balance. {remedy}") from error
    reshard(scorer)


def probe_batch(scorer: Scorer, *, whole: bool = True) -> Any:
    """A batch with two roots, and with branches inside a prompt, at its end and inside a completion."""
    generator, vocabulary = torch.Generator().manual_seed(0), scorer.model.config.get_text_config().vocab_size

    def ids(count: int) -> list[int]:
        return torch.randint(min(vocabulary, 250), (count,), generator=generator).tolist()  # avoids image tokens

    prompt, completion = ids(6), ids(4)
    first = Example(prompt, [Response(completion), Response(ids(3)), Response(completion[:1] + ids(2))])
    examples = [first, Example(ids(2), [Response(ids(4))]), Example(prompt[:2] + ids(1), [Response(ids(2))])]
    return scorer.batch_of(examples, whole=whole)


@torch.no_grad()
def probe_states(scorer: Scorer, batch: Batch, places: Tensor, packing: Packing | None = None) -> Tensor:
    """The final hidden states at some places of a batch."""
    states = scorer(batch, packing, read=lambda scorer, batch: scorer.final_states(batch, places))
    reshard(scorer)
    return states


@contextmanager
def _probing(scorer: Scorer) -> Iterator[None]:
    """Probe in fp32, for the tightest comparison, unless a frozen base is 16-bit. An error becomes `CannotPack`."""
    weights = language_model(scorer.model).parameters()
    exact = not is_sharded(scorer) and all(weight.requires_grad or weight.dtype == torch.float32 for weight in weights)
    try:
        with torch.no_grad(), _computing_in(torch.float32 if exact else scorer.precision, scorer):
            yield
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise CannotPack(f"the probe failed with {type(error).__name__}: {first_line(error)}") from error


@contextmanager
def _computing_in(precision: torch.dtype, scorer: Scorer) -> Iterator[None]:
    before, scorer.precision = scorer.precision, precision
    try:
        yield
    finally:
        scorer.precision = before
        reshard(scorer)


def proves_scores(name: str, scorer: Scorer, compare: Callable[[], Results], *, near: float = 5) -> bool:
    """Like `proves`, for whole passes. Rounding adds up in 16 bits, so fp32 decides a miss within `near` tolerances."""

    def within(results: Results, tolerance: float) -> bool:
        return all(error <= tolerance for error in errors_of(results))

    def decisive() -> Results:
        results, tolerance = compare(), TOLERANCE[scorer.precision]
        if scorer.precision == torch.float32 or within(results, tolerance) or not within(results, near * tolerance):
            return results
        upcast_layers(scorer.model)
        with _computing_in(torch.float32, scorer):
            exact = compare()
        return exact if within(exact, TOLERANCE[torch.float32]) else results

    return proves(name, scorer.precision, decisive)


def score_error(scores: Tensor, expected: Tensor) -> float:
    """The largest relative difference."""
    return ((scores - expected).abs() / (1 + expected.abs())).max().item()


def _prove_head(scorer: Scorer, batch: Batch) -> None:
    """Find the model's logit scale and soft cap. With those, either layout can compute the head in tiles."""
    model, config = scorer.model, scorer.model.config.get_text_config()
    if is_reward_model(model):
        return
    if not isinstance(head := model.get_output_embeddings(), nn.Linear):
        raise CannotPack("its head is not a plain linear layer")
    # The same config key is a factor in some models and a divisor in others, so the model's own output decides.
    factors = [value for name in _SCALE_KEYS if (value := getattr(config, name, None))]
    softcap = next((value for name in _SOFTCAP_KEYS if (value := getattr(config, name, None))), None)
    errors = {}
    with head.register_forward_hook(lambda layer, inputs, output: output * _GAIN):
        amplified = scorer(batch)  # small logits would hide a soft cap
    try:
        for scale in dict.fromkeys([1.0, *factors, *(1 / value for value in factors)]):
            transform = LogitTransform(scale, softcap)
            scorer.logits = replace(transform, scale=scale * _GAIN)
            errors[transform] = score_error(scorer(batch), amplified)
    finally:
        scorer.logits = None
    best = min(errors, key=errors.__getitem__)
    if not errors[best] <= TOLERANCE[scorer.precision]:
        raise CannotPack(f"its head's scores differ from its own by {errors[best]:.2%} on a probe")
    scorer.logits = best


def _prove_packed(scorer: Scorer, expected: Tensor, max_length: int) -> None:
    config = scorer.model.config.get_text_config()
    if others := set(_layer_kinds(config)) - _PER_TOKEN - _RECURRENT - _WITH_ATTENTION:
        raise CannotPack(f"it has layers of the kind {', '.join(sorted(others))}")
    scorer.set_packed(True)
    batch = probe_batch(scorer)
    packing = scorer.packing_of(batch)
    error = score_error(scorer(batch, packing), expected)
    _check_layers(config, packing, max_length)
    if not error <= TOLERANCE[scorer.precision]:
        raise CannotPack(f"packed and padded scores differ by {error:.2%} on a probe")
    scorer.attention_calls = packing.attention_calls


def _layer_kinds(config: PreTrainedConfig) -> list[str]:
    usual = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers


def _check_layers(config: PreTrainedConfig, packing: Packing, max_length: int) -> None:
    """Check that every layer used the packing, and with its configured window, which may be longer than a probe."""
    kinds = _layer_kinds(config)
    mixing = sum(kind not in _PER_TOKEN for kind in kinds)
    replaced = len(packing.attention_calls) + packing.mixer_calls
    if replaced < mixing or packing.mixer_calls < sum(kind in _RECURRENT for kind in kinds):
        raise CannotPack(f"not all of its {mixing} layers mix tokens in a way that can be replaced")
    with_attention = [kind for kind in kinds if kind in _WITH_ATTENTION]
    for number, call in enumerate(packing.attention_calls):
        kind = with_attention[number] if call.layer is None else kinds[call.layer]
        asked, configured = call.spec.window, config.sliding_window if "sliding" in kind else None
        if min(asked or max_length, max_length) != min(configured or max_length, max_length):
            raise CannotPack(f"its config gives a window of {configured}, but its attention asks for {asked}")


@torch.no_grad()
def rounding_error(scorer: Scorer, tokenizer: Tokenizer) -> float:
    """The median error that 16 bits cause in a token's log-probability. It ignores rare changes of an MoE's routing.

    A reward model's head may be new, so its error is that of a final state, relative to how much the states vary.
    """
    if scorer.precision == torch.float32:
        return 0.0
    ids, is_reward = tokenizer(_TEXT)["input_ids"][:24], is_reward_model(scorer.model)
    example = Example(ids[:1], [Response(ids[1 : at + 1], [False] * (at - 1) + [True]) for at in range(1, len(ids))])
    batch = scorer.batch_of([example])
    measure = partial(probe_states, scorer, batch, batch.predictors) if is_reward else partial(scorer, batch)
    rounded = measure()
    upcast_layers(scorer.model)
    with _computing_in(torch.float32, scorer):
        exact = measure()
    error = (rounded - exact).norm(dim=1) / (exact - exact.mean(0)).norm(dim=1) if is_reward else rounded - exact
    return error.abs().median().nan_to_num(math.inf, math.inf).item()
