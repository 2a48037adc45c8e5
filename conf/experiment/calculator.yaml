# @package _global_
# An agent, at a size for two CPU cores. SFT teaches SmolLM2 to call a calculator, and GRPO to use it on word problems.
defaults:
  - override /data: large_sums
  - override /reward: exact
  - override /model: smollm2

stages: [sft, grpo]  # untrained, the model makes no valid call for GRPO to reward
agent:
  tools: [trainers.agents.calculator:calculate]  # a plain function
  max_turns: 3  # a call, a second try, and the answer
model:
  lora:
    rank: 16  # quicker than all weights
stage:
  sft:
    data: calculator_traces  # they share no wording with the problems
    train:
      lr: 1.0e-3  # for adapters
      batch_size: 4  # conversations in a step
      epochs: 1  # enough for the format
  grpo:
    sampling:
      max_new_tokens: 48  # one call
    train:
      lr: 3.0e-4  # for adapters
      batch_size: 8  # prompts in a step
      max_steps: 16  # a quarter of the problems
