# The probability that the prompt with its continuation is positive.
terms:
  sentiment:
    path: distilbert/distilbert-base-uncased-finetuned-sst-2-english  # a classifier trained on SST-2
    label: POSITIVE  # the label to reward
