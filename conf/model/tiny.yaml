# A seeded random two-layer Llama with a byte tokenizer, for trying things out.
path: tiny  # built in; needs no download
