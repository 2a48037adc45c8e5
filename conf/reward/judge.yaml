# A language model's grade, from 0 to 1: reward=judge reward.url=URL reward.model=NAME reward.rubric=FILE_OR_TEXT.
terms:
  judge:
    url: ${reward.url}  # an OpenAI-compatible server
    model: ${reward.model}  # its name there
    rubric: ${reward.rubric}  # what makes a completion good
    api_key_env: ${reward.api_key_env}  # the variable that holds its key
    reasoning_effort: ${reward.reasoning_effort}  # for a reasoning model
