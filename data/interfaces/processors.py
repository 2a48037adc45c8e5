"""OpenRLHF's processors: scored samples become the rows of the next round of training."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from data.errors import UserError, located
from data.interfaces import report_skips
from data.layouts.values import as_number
from data.records import Record, group_by_prompt
from data.reward_tags import standardized, with_reward

Sample = dict[str, Any]  # input, output and reward
Processor = Callable[[Any, Iterable[Sample]], list[dict[str, Any]]]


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
        elif group.completions[best] == group.completions[worst]:
            skipped["with identical replies"] += 1
        else:
            chosen = {"chosen": group.completions[best], "chosen_reward": rewards[best]}
            rejected = {"rejected": group.completions[worst], "rejected_reward": rewards[worst]}
            pairs.append({"prompt": group.prompt} | chosen | rejected)
    report_skips("iter_dpo", skipped)
    return pairs


def rejection_sampling_processor(args: Any, objs: Iterable[Sample]) -> list[dict[str, Any]]:
    """For each input, its best output."""
    return [
        {"input": group.prompt, "output": group.completions[group.target], "reward": max(group.scores or [])}
        for group in _groups(objs)
    ]


def conditional_sft_processor(args: Any, objs: Iterable[Sample]) -> list[dict[str, Any]]:
    """A copy of every sample, with its reward written into its input."""
    template, rows = getattr(args, "reward_template", None), [dict(sample) for sample in objs]
    with_reward(template, "", 0)  # a wrong template is refused even without samples
    rewards = [_reward(row, at) for at, row in enumerate(rows)]
    if getattr(args, "normalize_reward", False):
        rewards = standardized(rewards)
        rows = [row | {"reward": reward} for row, reward in zip(rows, rewards, strict=True)]
    return [row | {"input": with_reward(template, row["input"], r)} for row, r in zip(rows, rewards, strict=True)]


PROCESSORS: dict[str, Processor] = {
    "iter_dpo": iterative_dpo_processor,
    "rs": rejection_sampling_processor,
    "csft": conditional_sft_processor,
}


def get_processor(name: str) -> Processor:
    if name not in PROCESSORS:
        raise UserError(f"There is no processor {name!r}. Choose one of: {', '.join(PROCESSORS)}.")
    return PROCESSORS[name]
