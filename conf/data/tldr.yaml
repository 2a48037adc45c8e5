# Pairs of summaries of Reddit posts, as plain text.
sources:
  tldr:
    path: trl-lib/tldr-preference  # the hub id
    eval_split: validation  # the held-out rows
    chat: false  # a prompt ends in "TL;DR:", which the model continues
