# Model-written word problems whose numbers are too large to guess, each with its answer.
sources:
  large_sums:
    path: bundled:large_sums  # ships inside the package
