# Completions labelled desirable or not, for KTO.
sources:
  kto_mix:
    path: trl-lib/kto-mix-14k  # the hub id
    eval_split: test  # the held-out rows
