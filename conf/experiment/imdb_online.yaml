# @package _global_
# The task and model of imdb_sentiment, learned online, for the most reward at a small KL.
defaults:
  - override /mode: grpo
  - override /data: imdb
  - override /reward: sentiment
  - override /model: distilgpt2

model:
  lora:
    rank: 4  # few weights gather little noise, and the reference needs no second model
data:
  max_length: 64  # prompt and continuation need 32
  max_examples: 2000  # training prompts
  take: first  # the rows that the published figures were measured on
  max_eval_examples: 500  # held-out prompts
sampling:
  min_first_tokens: 2  # a prompt is a review's first 2
  max_first_tokens: 8  # to 8 tokens
  max_new_tokens: 24  # and is continued for 24
  temperature: 1.0  # unbiased samples, so that the KL estimate is too
mode:
  loss: dr_grpo  # sees how much better a completion is, and makes beta the price of a nat
  kl: exact  # no noise from the penalty
  beta: 0.021  # reward for each nat of KL
  samples: 8  # for each prompt
train:
  lr: 1.3e-3  # for adapters
  betas: [0.7, 0.999]  # with more momentum, the KL overshoots and swings back
  schedule: linear  # the last steps average the noise away
  batch_size: 12  # prompts in a step
  max_steps: 190  # of 96 samples
