# @package _global_
# GRPO with a verifiable reward, at a size for two CPU cores: SmolLM2 learns to get word problems right.
defaults:
  - override /mode: grpo
  - override /data: sums
  - override /reward: exact
  - override /model: smollm2

model:
  lora:
    rank: 16  # quicker than all weights, with no optimizer state to speak of
data:
  max_length: 128  # prompt and completion need about 90
sampling:
  max_new_tokens: 24  # a sentence
train:
  lr: 3.0e-4  # for adapters
  schedule: linear  # the last steps add little noise
  batch_size: 8  # prompts in a step
  max_steps: 40  # under half of the problems
  eval_every: 20  # steps
