# @package _global_
# A Bradley-Terry reward model, from pairs of completions. Its model/ serves as reward=model.
mode:
  name: reward  # the objective
