# UltraChat's model-written conversations, for SFT.
sources:
  ultrachat:
    path: HuggingFaceH4/ultrachat_200k  # the hub id
    split: train_sft  # or train_gen
    eval_split: test_sft  # or test_gen
