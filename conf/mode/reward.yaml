# @package _global_
# A Bradley-Terry reward model, from pairs of replies. Its model/ serves as reward=model.
mode:
  name: reward  # the objective
train:
  lr: 2.0e-5  # as for fine-tuning, since the head is new
