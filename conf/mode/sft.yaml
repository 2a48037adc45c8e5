# @package _global_
# Supervised fine-tuning on the reply to imitate.
mode:
  name: sft  # the objective
