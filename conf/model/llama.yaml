# Llama 3.2, 1B. It is gated: accept its licence on the hub, then run `hf auth login`.
path: meta-llama/Llama-3.2-1B-Instruct  # the hub id
