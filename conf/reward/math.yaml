# 1 for a completion whose answer is mathematically equal to the row's, else 0. It needs math-verify.
terms:
  math:
    column: answer  # the column that holds it
    equality: math  # so 0.5 is \frac{1}{2}
