# @package _global_
# Kahneman-Tversky optimization, on replies labelled desirable or not.
mode:
  name: kto  # the objective
