# @package _global_
# Rounds of sampling, scoring with a reward, and training on the result.
mode:
  name: iterative  # the objective; mode.processor decides between DPO, KTO and SFT
train:
  schedule: constant  # a schedule starts again in each round
