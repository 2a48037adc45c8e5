# @package _global_
# Distillation: the student samples, and learns the teacher's next-token distribution at each of its tokens.
mode:
  name: distill  # the objective
  samples: 1  # for each prompt; with a reward, 8
  beta: 0.0  # no KL term, and so no reference
train:
  save_every: 50  # a step samples too, so steps are expensive
