# @package _global_
# Supervised fine-tuning on the completion to imitate.
mode:
  name: sft  # the objective
