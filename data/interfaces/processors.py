"""OpenRLHF's processors: scored samples become the rows of the next round of training."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from data.errors import UserError, excerpt, located
from data.interfaces import report_skips
from data.layouts.values import as_number
from data.records import Record, group_by_prompt

Sample = dict[str, Any]  # input, output and reward
Processor = Callable[[Any, Iterable[Sample]], list[dict[str, Any]]]
_REWARD_TEMPLATE = "{input} <rm_score>: {reward} "


def _reward(sample: Sample, position: int) -> float:
    if missing := [key for key in ("input", "output", "reward") if key not in sample]:
        raise UserError(f"Sample {position} has no {missing[0]!r}. Give each an input, output and reward.")
    with located(f"The reward of sample {position}"):
        return as_number(sample["reward"])


def _groups(samples: Iterable[Sample]) -> list[Record]:
    rewarded = [(sample, _reward(sample, at)) for at, sample in enumerate(samples)]
    return group_by_prompt(Record(s["input"], [s["output"]], scores=[reward]) for s, reward in rewarded)


def iterative_dpo_processor(args: Any, objs: Iterable[Sample]) -> list[dict[str, Any]]:
    """For each input, its best and its worst output. An input that shows no preference is left out."""
    pairs = []
    skipped: Counter[str] = Counter()
    for group in _groups(objs):
        rewards = group.scores or []
        best, worst = group.target, rewards.index(min(rewards))
        if best == worst:
            skipped["with one sample" if len(rewards) == 1 else "with equal rewards"] += 1
        elif group.replies[best] == group.replies[worst]:
            skipped["with identical replies"] += 1
        else:
            chosen = {"chosen": group.replies[best], "chosen_reward": rewards[best]}
            rejected = {"rejected": group.replies[worst], "rejected_reward": rewards[worst]}
            pairs.append({"prompt": group.prompt} | chosen | rejected)
    report_skips("iter_dpo", skipped)
    return pairs


def rejection_sampling_processor(args: Any, objs: Iterable[Sample]) -> list[dict[str, Any]]:
    """For each input, its best output."""
    return [
        {"input": group.prompt, "output": group.replies[group.target], "reward": max(group.scores or [])}
        for group in _groups(objs)
    ]


def conditional_sft_processor(args: Any, objs: Iterable[Sample]) -> list[dict[str, Any]]:
    """A copy of every sample, with its reward written into its input."""
    template = getattr(args, "reward_template", None) or _REWARD_TEMPLATE
    if "{input}" not in template or "{reward}" not in template:
        raise UserError(f"reward_template={excerpt(template)} must hold both {{input}} and {{reward}}.")
    rows = [dict(sample) for sample in objs]
    rewards = [_reward(row, at) for at, row in enumerate(rows)]
    if rows and getattr(args, "normalize_reward", False):
        mean = statistics.mean(rewards)
        deviation = statistics.stdev(rewards) if len(rows) > 1 else 0.0
        rewards = [(reward - mean) / deviation if deviation else 0.0 for reward in rewards]
        for row, reward in zip(rows, rewards, strict=True):
            row["reward"] = reward
    # Filled piece by piece, because an input may contain "{reward}", and a template may contain other braces.
    pieces = re.split(r"(\{input\}|\{reward\})", template)
    for row, reward in zip(rows, rewards, strict=True):
        fields = {"{input}": row["input"], "{reward}": f"{reward:.2f}"}
        row["input"] = "".join(str(fields.get(piece, piece)) for piece in pieces)
    return rows


PROCESSORS: dict[str, Processor] = {
    "iter_dpo": iterative_dpo_processor,
    "rs": rejection_sampling_processor,
    "csft": conditional_sft_processor,
}


def get_processor(name: str) -> Processor:
    if name not in PROCESSORS:
        raise UserError(f"There is no processor {name!r}. Choose one of: {', '.join(PROCESSORS)}.")
    return PROCESSORS[name]
