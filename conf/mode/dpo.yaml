# @package _global_
# Direct preference optimization, on pairs of replies.
mode:
  name: dpo  # the objective
