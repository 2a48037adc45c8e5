# UltraFeedback pairs, rated by GPT-4.
sources:
  ultrafeedback:
    path: HuggingFaceH4/ultrafeedback_binarized  # the hub id
    split: train_prefs  # or train_sft, train_gen
    eval_split: test_prefs  # or test_sft, test_gen
