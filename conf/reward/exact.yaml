# 1 for a completion that gives the row's answer, else 0.
terms:
  exact:
    column: answer  # the column that holds it
