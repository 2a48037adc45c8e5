# SmolVLM, 256M: a chat model that reads images, and trains on a laptop.
path: HuggingFaceTB/SmolVLM-256M-Instruct  # the hub id
