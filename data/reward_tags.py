"""Conditional SFT writes a completion's reward into its prompt, as a tag."""

import re
import statistics
from collections.abc import Sequence

from data.errors import UserError, excerpt

_DEFAULT_TEMPLATE = "{input} <rm_score>: {reward} "


def with_reward(template: str | None, text: object, reward: float) -> str:
    template = template or _DEFAULT_TEMPLATE
    if "{input}" not in template or "{reward}" not in template:
        raise UserError(f"reward_template={excerpt(template)} must hold both {{input}} and {{reward}}.")
    # In one pass, since the text may itself spell a field, and the template may hold other braces.
    fields = {"{input}": str(text), "{reward}": f"{reward:.2f}"}
    return re.sub(r"\{input\}|\{reward\}", lambda found: fields[found[0]], template)


def standardized(rewards: Sequence[float]) -> list[float]:
    """With a mean of 0 and a sample standard deviation of 1. Equal rewards all become 0."""
    if len(rewards) < 2 or not (deviation := statistics.stdev(rewards)):
        return [0.0] * len(rewards)
    mean = statistics.mean(rewards)
    return [(reward - mean) / deviation for reward in rewards]
