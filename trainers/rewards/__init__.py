"""Rewards for episodes: functions, known answers, classifiers and judges."""

from trainers.rewards.functions import brevity

__all__ = ["brevity"]  # stored configs name it as trainers.rewards:brevity
