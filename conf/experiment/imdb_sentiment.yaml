# @package _global_
# The sentiment task of the DPO paper (arXiv 2305.18290), at a size for two CPU cores: continue the
# first few tokens of a film review so that the whole reads as positive.
defaults:
  - override /mode: iterative
  - override /data: imdb
  - override /reward: sentiment
  - override /model: distilgpt2

data:
  max_length: 64  # prompt and continuation need 32
  max_examples: 2000  # training prompts
  take: first  # the rows that the published figures were measured on
  max_eval_examples: 256  # held-out prompts
sampling:
  min_first_tokens: 2  # a prompt is a review's first 2
  max_first_tokens: 8  # to 8 tokens
  max_new_tokens: 24  # and is continued for 24
  temperature: 1.0  # unbiased samples, so that the KL estimate is too
mode:
  rounds: 4  # of sampling and training
  prompts: 144  # in each round
  samples: 4  # for each prompt
  processor: ranked  # all six pairs, so that every sample is learned from
  beta: 0.15  # holds the KL down
train:
  lr: 2.25e-5  # a higher rate spends its KL on noise
  batch_size: 8  # prompts in a step
