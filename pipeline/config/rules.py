"""The rules by which a run chooses the `auto` keys. docs/methods.md states them."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from conf.schema import TASK_LAYOUT, Config, Data, Mode, Source


class Choice(NamedTuple):
    value: Any
    reason: str


Choices = dict[str, Choice]  # by the config's dotted keys

SAMPLED_PROMPTS = 256  # the default limit on the held-out prompts that training samples from
_FEW_STEPS, _MANY_STEPS = 30, 500
_MAX_AUTO_EPOCHS = 5
_NARROW, _WIDE = 1024, 3584  # the hidden sizes of models of about 0.5B and 7B
# Peak learning rates for full fine-tuning, indexed by [narrow or wide model][few or many steps].
_RATES = {
    "preferences": ((3e-5, 5e-6), (1e-6, 5e-7)),
    "imitation": ((3e-5, 2e-5), (2e-5, 1e-5)),
    "online": ((1e-5, 2e-6), (2e-6, 1e-6)),
}
_VARIED_TRIGRAMS, _MIN_VARIETY = 9, 1 / 3  # new trigrams in one fresh sentence; the floor of `variety`
_LORA_FACTOR, _LORA_ALPHA = 15, 32
_BETAS = {"simpo": 2.0, "sigmoid_norm": 5.0}
_ANSWER_TOKENS, _REASONING_TOKENS = 512, 4096
_FALLBACK_CONTEXT = 32768  # for a model that has no limit, such as a state space model


def for_loss(mode: Mode) -> Choices:
    if not mode.has_implicit_reward:
        return {}
    beta = Choice(_BETAS.get(mode.loss or "", Mode.beta), f"usual for {mode.loss or mode.trains_as}")
    is_weighted = mode.desirable_weight != 1 or mode.undesirable_weight != 1
    balance = Choice(False, "class weights are given") if is_weighted else Choice(True, "both labels weigh the same")
    return {"mode.beta": beta} | ({"mode.balance": balance} if mode.loss_input == "labels" else {})


def sources(config: Config) -> dict[str, Source]:
    """Where the user's code may write the prompts, rows need none, and an environment needs no rows."""
    given = config.data.sources
    if not config.agent.reads_rows:
        return given
    if config.agent.environment and list(given) == ["demo"] and "data" not in config.overridden:
        given = {"tasks": Source("bundled:tasks")}
    return {name: replace(source, layout=source.layout or TASK_LAYOUT) for name, source in given.items()}


def max_length(context: int | None) -> Choice:
    return Choice(context, "the model's context") if context else Choice(_FALLBACK_CONTEXT, "the model has no limit")


def max_new_tokens(data: Data, template: object) -> Choice:
    length, may_reason = data.max_length, data.template_options.get("enable_thinking") is not False
    reasons = may_reason and re.search("think|reasoning", str(template), re.IGNORECASE)
    wanted, purpose = (_REASONING_TOKENS, "reasoning and an answer") if reasons else (_ANSWER_TOKENS, "a whole answer")
    return Choice(wanted, f"room for {purpose}") if 2 * wanted <= length else Choice(length // 2, "half of the length")


def epochs(config: Config, examples: int, steps_per_epoch: int) -> Choices:
    if config.train.max_steps or config.mode.has_rounds:
        return {}
    wanted = min(math.ceil(_FEW_STEPS / steps_per_epoch), _MAX_AUTO_EPOCHS)
    if wanted == 1 or examples == config.data.max_examples:  # a limit that is reached suggests a quick trial
        return {"train.epochs": Choice(1, f"{steps_per_epoch:,} steps")}
    return {"train.epochs": Choice(wanted, f"one pass has only {steps_per_epoch} steps")}


def variety(completions: Sequence[Sequence[int]]) -> float:
    """How much these completions differ from each other, from 1/3 for copies of a few templates to 1."""
    trigrams = {tuple(ids[at : at + 3]) for ids in completions for at in range(len(ids) - 2)}
    return float(np.clip(len(trigrams) / len(completions) / _VARIED_TRIGRAMS, _MIN_VARIETY, 1)) if completions else 1.0


def learning_rate(config: Config, width: int, steps: int, variety: float = 1.0) -> Choice:
    """The table's rate, interpolated on log scales between its run lengths and its widths.

    At its high rate for a short run, a narrow model would answer everything with a few repeated completions.
    """
    mode, lora = config.mode, config.model.lora
    imitates = not mode.has_implicit_reward or mode.loss == "orpo"
    rates = np.log(_RATES["online" if config.weighs_samples else "imitation" if imitates else "preferences"])
    rates[0, 0] += np.log(variety)
    by_width = [np.interp(np.log(steps), np.log([_FEW_STEPS, _MANY_STEPS]), row) for row in rates]
    rate = np.exp(np.interp(np.log(width), np.log([_NARROW, _WIDE]), by_width))
    if lora.rank:  # with the scale alpha / rank, an adapter's first updates grow with alpha and not with the rank
        alpha = (lora.alpha or 2 * lora.rank) * (math.sqrt(lora.rank) if lora.rslora else 1)
        rate *= _LORA_FACTOR * math.sqrt(_LORA_ALPHA / alpha)
    loss = (mode.loss or mode.trains_as) + (" on repetitive completions" if variety < 0.7 else "")
    weights = "LoRA" if lora.rank else "all weights"
    return Choice(float(f"{rate:.2g}"), f"for {loss}, {weights}, a width of {width:,} and {steps:,} steps")


def sampled_prompts(config: Config, *, takes_all: bool) -> int | None:
    """How many held-out prompts are sampled from at most. `takes_all` lifts the default limit."""
    return config.sampling.eval_prompts or config.data.max_eval_examples or (None if takes_all else SAMPLED_PROMPTS)
