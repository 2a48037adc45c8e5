# @package _global_
# Online RL: each step samples a group of replies to each prompt, scores them and learns from their differences.
mode:
  name: grpo  # the objective
  samples: 8  # in a group
  beta: 0.0  # no KL term, and so no reference
train:
  lr: 1.0e-6  # for all weights; adapters take ten to a hundred times more
  save_every: 50  # a step samples too, so it is dear
