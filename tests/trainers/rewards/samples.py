"""Rewards and episodes, without a run."""

from unittest.mock import patch

import torch

from conf.schema import Reward, Term
from data.layouts.turns import turn
from tests.episodes import episode
from trainers.rewards.rewards import Rewards

CHAT = [turn("user", "Q")]


def rewards_of(config, cache=None):
    return Rewards(config, None, torch.device("cpu"), torch.float32, False, cache)


def of_functions(*functions, **settings):
    """The terms are named a, b and c, and weigh 1, 10 and 100."""
    named = dict(zip("abc", functions, strict=False))
    terms = {name: Term(function=name, weight=10**at) for at, name in enumerate(named)}
    with patch("trainers.rewards.rewards.import_function", lambda name, setting: named[name]):
        return rewards_of(Reward(terms, **settings))


def make_episode(text, prompt=CHAT, ids=(1, 2), **columns):
    return episode(text, prompt, ids=ids, columns=columns)


def totals(rewards, *episodes):
    return [grade.reward for grade in rewards(episodes)[0]]
