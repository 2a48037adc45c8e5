# The base model of smollm2, which has no chat template.
path: HuggingFaceTB/SmolLM2-135M
