# Pairs of summaries of Reddit posts, as plain text.
sources:
  tldr:
    path: trl-lib/tldr-preference  # the hub id
    eval_split: validation  # the held-out rows
