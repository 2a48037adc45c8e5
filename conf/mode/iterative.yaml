# @package _global_
# Rounds of sampling, scoring with a reward, and training on the result.
mode:
  name: iterative  # the objective; mode.processor decides between DPO, KTO and SFT
train:
  lr: 5.0e-6  # as for DPO
  schedule: constant  # a schedule starts again in each round
