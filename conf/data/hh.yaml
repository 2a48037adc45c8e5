# Anthropic's helpfulness and harmlessness dialogues, labelled by its crowdworkers.
sources:
  hh:
    path: Anthropic/hh-rlhf  # the hub id
    subset: null  # harmless-base, helpful-base, helpful-online or helpful-rejection-sampled; null for all
    layout: hh  # two whole transcripts
    eval_split: test  # the held-out rows
