# @package _global_
# Online RL on pictures, at a size for two CPU cores: SmolVLM learns to count the shapes of one colour.
defaults:
  - override /mode: grpo
  - override /data: shapes
  - override /reward: exact
  - override /model: smolvlm

data:
  processor_options:
    do_image_splitting: false  # one tile is enough for such small pictures
sampling:
  max_new_tokens: 6  # a number
train:
  lr: 1.0e-5  # for all weights of the language model
  batch_size: 8  # pictures in a step
  epochs: 2  # the second encodes no picture again
