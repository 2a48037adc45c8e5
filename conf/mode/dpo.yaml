# @package _global_
# Direct preference optimization, on pairs of completions.
mode:
  name: dpo  # the objective
