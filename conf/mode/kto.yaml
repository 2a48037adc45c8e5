# @package _global_
# Kahneman-Tversky optimization, on completions labelled desirable or not.
mode:
  name: kto  # the objective
