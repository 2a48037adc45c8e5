"""Proof, as a model loads, that the tiled head and the packed layout give the numbers of its own forward pass."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from data.batching.batches import make_batch, packed_batch, padded_batch
from data.errors import UserError, first_line
from data.examples import Example, Response
from trainers.distributed.sharding import is_sharded, reshard
from trainers.kernels.head import LogitTransform
from trainers.kernels.packing import CannotPack, Packing
from trainers.models.structure import is_reward_model, language_model, routers
from trainers.scoring.scorer import Scorer

log = logging.getLogger("preftune")

# Relative, on sums over a few tokens. Leaks between examples are far larger.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
_SCALE_KEYS = (
    "logit_scale",
    "logits_scaling",
    "lm_head_multiplier",
    "output_multiplier",
    "logits_mup_width_multiplier",
)
_SOFTCAP_KEYS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_GAIN = 30.0
_MIX_NO_TOKENS = {"moe", "mlp"}
_RECURRENT = {"linear_attention", "mamba", "conv"}
# An unknown kind, such as sparse attention, may differ from these only beyond a probe's length.
_WITH_ATTENTION = {"full_attention", "attention", "chunked_attention", "sliding_attention", "hybrid", "hybrid_sliding"}


def choose_packing(scorer: Scorer, wanted: str, max_length: int) -> None:
    """Apply `train.layout`. Where packing is not proved right, `auto` falls back to padded, and `packed` fails."""
    problem = None
    scorer.set_packed(False)
    scorer.logits = None
    try:
        with _probing(scorer):
            examples = probe_examples(scorer.model.config.get_text_config().vocab_size)
            expected = scorer(padded_batch(examples, whole=True).to(scorer.model.device))
            _prove_head(scorer, examples)
            if wanted != "padded":
                return _prove_packed(scorer, examples, expected, max_length)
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
    """Refuse a model that can see the token that it predicts, as it would learn nothing."""
    if is_reward_model(scorer.model):
        return
    first_only = [True] + [False] * 5
    example = Example([5, 6], [Response([7, *range(start, start + 5)], first_only) for start in (8, 13)])
    one, other = scorer(padded_batch([example], whole=True).to(scorer.model.device)).tolist()
    reshard(scorer)
    if abs(one - other) > _TOLERANCE[scorer.precision] * (1 + abs(one)):
        raise UserError(
            f"{type(scorer.model).__name__} is not causal here: its predictions depend on later tokens. "
            "Name a causal language model."
        )


@torch.no_grad()
def require_balance(scorer: Scorer, path: str) -> None:
    """Refuse `mode.router_weight` for a model whose load-balancing loss cannot be taken."""
    remedy = "Leave mode.router_weight out."
    if not routers(scorer.model):
        raise UserError(f"{path} has no router that preftune knows. {remedy}")
    examples = probe_examples(scorer.model.config.get_text_config().vocab_size)
    try:
        scorer(make_batch(examples, scorer.packed, whole=True).to(scorer.model.device), with_balance=True)
    except (AttributeError, LookupError, RuntimeError) as error:
        raise UserError(f"The routers of {path} are of a kind that preftune cannot balance. {remedy}") from error
    reshard(scorer)


def probe_examples(vocabulary: int) -> list[Example]:
    """A forest with two roots, and branches within a prompt, at its end and within a reply."""
    generator = torch.Generator().manual_seed(0)

    def ids(count: int) -> list[int]:
        return torch.randint(min(vocabulary, 250), (count,), generator=generator).tolist()  # no image's placeholder

    prompt, reply = ids(6), ids(4)
    first = Example(prompt, [Response(reply), Response(ids(3)), Response(reply[:1] + ids(2))])
    return [first, Example(ids(2), [Response(ids(4))]), Example(prompt[:2] + ids(1), [Response(ids(2))])]


@contextmanager
def _probing(scorer: Scorer) -> Iterator[None]:
    """A block in fp32, which gives the sharpest comparison, unless a frozen base is bf16. What fails cannot pack."""
    precision = scorer.precision
    weights = language_model(scorer.model).parameters()
    if not is_sharded(scorer) and all(weight.requires_grad or weight.dtype == torch.float32 for weight in weights):
        scorer.precision = torch.float32
    try:
        with torch.no_grad():
            yield
    except torch.OutOfMemoryError:
        raise
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
        raise CannotPack(f"the probe failed with {type(error).__name__}: {first_line(error)}") from error
    finally:
        scorer.precision = precision
        reshard(scorer)


def score_error(scores: Tensor, expected: Tensor) -> float:
    """The largest relative difference."""
    return ((scores - expected).abs() / (1 + expected.abs())).max().item()


def _prove_head(scorer: Scorer, examples: list[Example]) -> None:
    """Find what the model does to its head's output, with which either layout can go a tile at a time."""
    model, config = scorer.model, scorer.model.config.get_text_config()
    if is_reward_model(model):
        return
    if not isinstance(head := model.get_output_embeddings(), nn.Linear):
        raise CannotPack("its head is not a plain linear layer")
    # One config name can mean to multiply or to divide, so the model's own output decides.
    factors = [value for name in _SCALE_KEYS if (value := getattr(config, name, None))]
    softcap = next((value for name in _SOFTCAP_KEYS if (value := getattr(config, name, None))), None)
    batch, errors = padded_batch(examples, whole=True).to(model.device), {}
    with head.register_forward_hook(lambda layer, inputs, output: output * _GAIN):
        amplified = scorer(batch)  # small logits would hide a cap
    try:
        for scale in dict.fromkeys([1.0, *factors, *(1 / value for value in factors)]):
            transform = LogitTransform(scale, softcap)
            scorer.logits = replace(transform, scale=scale * _GAIN)
            errors[transform] = score_error(scorer(batch), amplified)
    finally:
        scorer.logits = None
    best = min(errors, key=errors.__getitem__)
    if not errors[best] <= _TOLERANCE[scorer.precision]:
        raise CannotPack(f"its head's scores differ from its own by {errors[best]:.2%} on a probe")
    scorer.logits = best


def _prove_packed(scorer: Scorer, examples: list[Example], expected: Tensor, max_length: int) -> None:
    config = scorer.model.config.get_text_config()
    if others := set(_layer_kinds(config)) - _MIX_NO_TOKENS - _RECURRENT - _WITH_ATTENTION:
        raise CannotPack(f"it has layers of the kind {', '.join(sorted(others))}")
    scorer.set_packed(True)
    batch = packed_batch(examples, whole=True).to(scorer.model.device)
    packing = scorer.packing_of(batch)
    error = score_error(scorer(batch, packing), expected)
    _check_layers(config, packing, max_length)
    if not error <= _TOLERANCE[scorer.precision]:
        raise CannotPack(f"packed and padded scores differ by {error:.2%} on a probe")
    scorer.attention_calls = packing.attention_calls


def _layer_kinds(config: PreTrainedConfig) -> list[str]:
    usual = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers


def _check_layers(config: PreTrainedConfig, packing: Packing, max_length: int) -> None:
    """Check that every layer has asked the packing, and for its configured window, which a probe may not reach."""
    kinds = _layer_kinds(config)
    mixing = sum(kind not in _MIX_NO_TOKENS for kind in kinds)
    replaced = len(packing.attention_calls) + packing.mixer_calls
    if replaced < mixing or packing.mixer_calls < sum(kind in _RECURRENT for kind in kinds):
        raise CannotPack(f"not all of its {mixing} layers mix tokens in a way that can be replaced")
    with_attention = [kind for kind in kinds if kind in _WITH_ATTENTION]
    for number, call in enumerate(packing.attention_calls):
        kind = with_attention[number] if call.layer is None else kinds[call.layer]
        asked, configured = call.spec.window, config.sliding_window if "sliding" in kind else None
        if min(asked or max_length, max_length) != min(configured or max_length, max_length):
            raise CannotPack(f"its config gives a window of {configured}, but its attention asks for {asked}")
