# @package _global_
# Kahneman-Tversky optimization, on replies labelled desirable or not.
mode:
  name: kto  # the objective
train:
  lr: 5.0e-6  # lower it for large models, as for DPO
