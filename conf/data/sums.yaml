# Model-written word problems of one step, each with its answer. No held-out problem repeats a sum of the training rows.
sources:
  sums:
    path: bundled:sums  # ships inside the package
