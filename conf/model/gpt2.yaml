# GPT-2, 124M: a base model with a context of 1,024 tokens and no chat template.
path: openai-community/gpt2  # the hub id
