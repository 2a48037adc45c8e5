# @package _global_
# The first stage of the DPO paper's dialogue task (arXiv 2305.18290): Pythia 2.8B learns HH's chosen completions.
# The settings are those of the authors' repository, except that AdamW replaces RMSprop. It has not been run at full size.
defaults:
  - override /mode: sft
  - override /data: hh
  - override /model: pythia28

data:
  max_length: 512  # of a prompt and its completion
  max_prompt_length: 256  # a long prompt is never truncated below this
  max_eval_examples: 256  # held-out dialogues
train:
  batch_size: 64  # dialogues in a step
  lr: 5.0e-7  # the repository's default, in both stages
  schedule: constant  # after the warm-up
  warmup_steps: 150  # of a linear rise
  max_grad_norm: 10.0  # where the gradient is clipped
  eval_every: 312  # about 20,000 dialogues
