"""Rewards that tests name by file."""

import os
import random
import sys
import time


def letters(prompts, replies):
    """Tells nearly any two random replies apart."""
    return [sum(map(ord, reply)) % 997 / 997 for reply in replies]


def noisy(prompts, replies):
    return [random.random() for _ in replies]


def easy_rows_score_high(prompts, replies, easy):
    return [10 * is_easy + value for is_easy, value in zip(easy, letters(prompts, replies), strict=True)]


def constant(prompts, replies):
    return [1.0] * len(replies)


def raises(prompts, replies):
    return (1 / 0 for _ in replies)


def too_few(prompts, replies):
    return [1.0]


def not_finite(prompts, replies):
    return [float("nan")] * len(replies)


def not_numbers(prompts, replies):
    return replies


def fails_on_rank_one(prompts, replies):
    if os.environ["RANK"] == "1":
        raise RuntimeError("the judge is away")
    time.sleep(float(os.environ.get("BUSY_SECONDS", 0)))
    return letters(prompts, replies)


def mended(prompts, replies):
    """Its behaviour is set from outside, as if its file were edited."""
    return [float(os.environ["REWARD_SCALE"]) * value for value in letters(prompts, replies)]


def meddles(prompts, replies, notes):
    """Scores as `letters` does while each sample's things are its own, and changes them all."""
    scores = letters(prompts, replies)
    for at, (prompt, note) in enumerate(zip(prompts, notes, strict=True)):
        scores[at] += len(prompt) + len(note["seen"]) - 2
        prompt[0]["content"] += " Edited."
        prompt.append({"role": "assistant", "content": replies[at]})
        note["seen"].append(None)
    replies.reverse()
    return scores


def tires(prompts, replies, calls=[]):  # noqa: B006
    """Tells replies apart in its first call only."""
    calls.append(None)
    return (letters if len(calls) == 1 else constant)(prompts, replies)


def exits(prompts, replies):
    sys.exit()


def by_ids(completion_ids, **_):
    """It does not apply to some replies."""
    return [None if sum(ids) % 7 == 0 else sum(ids) % 11 / 11 for ids in completion_ids]
