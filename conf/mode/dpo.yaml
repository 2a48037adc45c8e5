# @package _global_
# Direct preference optimization, on pairs of replies.
mode:
  name: dpo  # the objective
train:
  lr: 5.0e-6  # for models up to about 1B; at 7B and over, 5e-7 is usual
