# Grade-school word problems (Cobbe et al., 2021), whose worked answers end in "#### 72": for reward=math, or for SFT.
sources:
  gsm8k:
    path: openai/gsm8k  # the hub id
    subset: main  # or socratic
    eval_split: test  # the held-out rows
