# @package _global_
# The second stage of the DPO paper's dialogue task. It has not been run at full size. Run the first before it:
#   python train.py experiment=dpo_paper_sft run_dir=outputs/pythia-sft
defaults:
  - override /mode: dpo
  - override /data: hh
  - override /model: pythia28_sft

mode:
  beta: 0.1  # the paper's default
data:
  max_length: 512  # of a prompt and one completion
  max_prompt_length: 256  # a long prompt is never truncated below this
  max_eval_examples: 256  # held-out pairs
train:
  batch_size: 64  # pairs in a step
  lr: 5.0e-7  # the repository's default; the paper's appendix gives 1e-6
  schedule: constant  # after the warm-up
  warmup_steps: 150  # of a linear rise
  max_grad_norm: 10.0  # as in the first stage
  eval_every: 312  # about 20,000 pairs
