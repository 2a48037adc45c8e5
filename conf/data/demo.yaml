# 120 model-written pairs that prefer a one-sentence answer to the same answer with padding after it.
sources:
  demo:
    path: bundled:demo  # ships inside the package
