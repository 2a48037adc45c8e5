# @package _global_
# Online RL: each step samples a group of completions to each prompt, scores them and learns from their differences.
mode:
  name: grpo  # the objective
  samples: 8  # in a group
  beta: 0.0  # no KL term, and so no reference
train:
  save_every: 50  # a step samples too, so steps are expensive
