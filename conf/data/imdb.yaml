# Film reviews (Maas et al., 2011) as plain text: for SFT, or as the start of prompts to sample from.
sources:
  imdb:
    path: stanfordnlp/imdb  # the hub id
    layout: review  # turns <br /> into line breaks
    eval_split: test  # the held-out rows
    chat: false  # a review's first words are no question
