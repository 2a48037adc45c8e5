# Orca's instructions with a pair of model-written completions. Held out by prompt, as there is one split.
sources:
  orca:
    path: Intel/orca_dpo_pairs  # the hub id
