# @package _global_
# KTO (arXiv 2402.01306) on UltraFeedback, from the SFT model behind Zephyr. The settings are the defaults of the
# authors' repository, ContextualAI/HALOs, most of them at commit 00a123c. It has not been run at full size.
defaults:
  - override /mode: kto
  - override /data: ultrafeedback
  - override /model: mistral_sft

mode:
  beta: 0.1  # each pair gives a desirable and an undesirable example, so the class weights stay at 1
data:
  max_length: 1024  # of a prompt and its completion
  max_prompt_length: 512  # a long prompt is never truncated below this
  max_eval_examples: 256  # held-out examples
train:
  batch_size: 32  # examples in a step
  lr: 5.0e-6  # ten times DPO's
  schedule: constant  # after the warm-up
  warmup_steps: 150  # of a linear rise
  max_grad_norm: 5.0  # where the gradient is clipped
  gradient_checkpointing: true  # for 7B weights
