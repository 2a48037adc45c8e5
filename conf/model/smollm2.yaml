# A 135M chat model that trains on a laptop.
path: HuggingFaceTB/SmolLM2-135M-Instruct  # the hub id
