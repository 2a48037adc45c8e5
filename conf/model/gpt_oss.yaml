# gpt-oss, 21B: an MoE model, dequantized from MXFP4 as it loads. One GPU needs model.lora.rank.
path: openai/gpt-oss-20b  # the hub id
