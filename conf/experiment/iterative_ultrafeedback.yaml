# @package _global_
# Iterative DPO on UltraFeedback's prompts. The settings are those of train_iterative_dpo_llama.sh in OpenRLHF
# (commit 05ba000), which has other prompts, its own reward model and an Adam beta2 of 0.95. The script sets
# neither beta nor the schedule, so those are usual values. It has not been run at full size.
defaults:
  - override /mode: iterative
  - override /data: ultrafeedback
  - override /reward: model
  - override /model: llama3_sft

reward:
  path: sfairXC/FsfairX-LLaMA3-RM-v0.1  # a sequence classifier with one score
data:
  max_length: 4096  # of a prompt and one completion
  max_eval_examples: 256  # held-out prompts
sampling:
  max_new_tokens: 2048  # which leaves 2,048 for the prompt
  temperature: 1.0  # unbiased samples
  batch_tokens: 131072  # 17 GB of keys and values
mode:
  rounds: 5  # of sampling and training
  prompts: 10240  # in each round
  samples: 16  # for each prompt
  processor: iter_dpo  # the best against the worst
  beta: 0.1  # DPO's usual
train:
  batch_size: 128  # pairs in a step
  lr: 5.0e-7  # the peak of each round
  schedule: cosine  # over a round's 80 steps
  warmup_steps: 3  # about 3% of them
  gradient_checkpointing: true  # for 8B weights
