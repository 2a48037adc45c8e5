# @package _global_
# The DPO paper's dialogue task (arXiv 2305.18290) in full: Pythia 2.8B learns HH's chosen completions, then its pairs.
# It is dpo_paper_sft and then dpo_paper in one command. It has not been run at full size.
defaults:
  - dpo_paper_sft  # the model, the data and the optimizer, which both stages share
  - _self_

stages: [sft, dpo]  # DPO starts from the SFT model, which is thereby its reference
mode:
  beta: 0.1  # the paper's default; only DPO reads it
