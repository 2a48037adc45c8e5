# @package _global_
# On-policy distillation, at a size for two CPU cores: a base model learns to answer as a larger chat model does.
defaults:
  - override /mode: distill
  - override /data: demo
  - override /model: smollm2_base  # it takes the teacher's chat template

teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct  # with the same tokenizer
sampling:
  max_new_tokens: 64  # a short answer
  eval_samples: 2  # for each of the 24 held-out questions
train:
  lr: 1.0e-4  # for all weights
  warmup_steps: 4  # Adam's first steps are its largest
  batch_size: 8  # questions in a step
  epochs: 5  # each with new samples
