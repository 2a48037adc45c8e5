# @package _global_
# Supervised fine-tuning on the reply to imitate.
mode:
  name: sft  # the objective
train:
  lr: 2.0e-5  # usual for full fine-tuning
