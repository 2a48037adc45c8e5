# Qwen3, 0.6B: a chat model with a thinking template.
path: Qwen/Qwen3-0.6B  # the hub id
