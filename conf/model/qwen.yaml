# Qwen3, 0.6B: a chat model with a reasoning template.
path: Qwen/Qwen3-0.6B  # the hub id
