# A language model's grade, from 0 to 1: reward=judge reward.url=URL reward.model=NAME reward.rubric=FILE_OR_TEXT.
terms:
  judge:
    url: ${reward.url}  # an OpenAI-compatible server; a key comes from OPENAI_API_KEY
    model: ${reward.model}  # its name there
    rubric: ${reward.rubric}  # what makes a reply good
